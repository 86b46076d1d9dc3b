"""What a run keeps in its `output_dir`, and how it goes on from there."""
