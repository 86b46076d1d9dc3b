"""Files to records, conversations, samples, the index and the plan. NumPy only: no Paddle."""
