"""A training run, from a config to its result, in this process or on ranks that it starts."""
