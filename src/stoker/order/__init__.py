"""Which indices make each batch, with which seeds and on which rank; and checkpoints of that."""
