"""Turns a Dataset into a plan that writes whole batches, or failing that faster samples."""
