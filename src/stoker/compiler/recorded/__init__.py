"""The recorded run: the user's code runs for real, and its deterministic work is done once."""
