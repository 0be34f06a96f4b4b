"""Only for loaders that version 0.1.0 pickled."""
