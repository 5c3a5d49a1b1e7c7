"""One module per command. The docstring of a command's function is its `--help` text."""
