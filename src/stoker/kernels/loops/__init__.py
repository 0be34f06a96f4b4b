"""The Numba sources. Only the builder's process imports them."""
