"""What a Dataset can reach, whether it has changed, and whether it is safe in another process."""
