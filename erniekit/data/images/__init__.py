"""Load images, and turn them into placeholder tokens and pixel values."""
