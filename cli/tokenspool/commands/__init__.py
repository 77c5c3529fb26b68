"""The commands. Each is a function that adds its flags to a parser, parses the words and returns an exit status."""
