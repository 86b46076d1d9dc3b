"""Sources, and the records in their files."""
