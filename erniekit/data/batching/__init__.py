"""Mix, shuffle and pack samples, and cut them into steps and batches."""
