"""How good a model is, and whether a device computes it rightly."""
