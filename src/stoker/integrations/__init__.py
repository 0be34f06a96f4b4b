"""Keeps Stoker's loader in use under frameworks that would build torch's in its place."""
