"""Functions that take a graph, and return a faster one with the same results."""
