"""A file for each row format."""
