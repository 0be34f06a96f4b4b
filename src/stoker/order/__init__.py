"""Which indices, with which seeds."""
