"""Records to samples: their tokens, and which are trained."""
