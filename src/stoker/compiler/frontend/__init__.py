"""Traces the source of a `__getitem__` into a graph, without running the user's code."""
