"""What the data verbs say about a dataset."""
