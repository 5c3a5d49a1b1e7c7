"""The user's inputs to a study: settings, search space, constraints and budget."""
