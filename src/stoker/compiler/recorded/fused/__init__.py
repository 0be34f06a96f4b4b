"""Image operations and conversions that are put off, so that kernels do them in one pass."""
