"""The back end that loads one sample at a time, with cached reads and fused transforms."""
