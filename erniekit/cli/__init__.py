"""The command line. It parses arguments, calls a function of `erniekit.commands`, and prints."""
