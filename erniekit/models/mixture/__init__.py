"""What the families with a mixture of experts share."""
