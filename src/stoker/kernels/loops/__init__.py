"""The Numba sources. Only the compiler's process imports them."""
