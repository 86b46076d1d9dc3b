"""From an index to one rank's batches: the mix, packs, steps and forests."""
