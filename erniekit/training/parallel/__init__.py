"""Training on several ranks: the launcher, data parallelism and ZeRO sharding."""
