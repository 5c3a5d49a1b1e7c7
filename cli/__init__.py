"""The command-line interface. A command parses flags, calls the library and prints the result."""
