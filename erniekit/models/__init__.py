"""Models: their layers, their families, LoRA, and their files."""
