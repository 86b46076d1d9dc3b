"""Where models are downloaded from: a file for each hub, each through that hub's own library."""
