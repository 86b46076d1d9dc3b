"""What the families that take pictures have in common."""
