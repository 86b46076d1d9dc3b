"""Where tests/goldens comes from: the cases, the libraries that answer them, and the renewal."""
