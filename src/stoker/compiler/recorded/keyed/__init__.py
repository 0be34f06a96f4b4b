"""Calls that are the same in each epoch: their keys, their handles, and what is kept of them."""
