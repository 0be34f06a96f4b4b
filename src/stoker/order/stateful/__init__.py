"""Checkpoints for samplers and Datasets that have `state_dict` and `load_state_dict`."""
