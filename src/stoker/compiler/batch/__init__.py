"""The back end that writes whole batches."""
