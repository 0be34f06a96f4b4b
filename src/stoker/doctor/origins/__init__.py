"""Finds where the user can change a loader's arguments: a flag, or a call in their own code."""
