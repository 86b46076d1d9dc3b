"""Where a run's curves go besides its own folder: a file for each library."""
