"""Read files and in-memory rows into records."""
