"""The steps of an image's program, and the reading of its file."""
