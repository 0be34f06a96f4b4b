"""What `collate_fn` gives, made faster where it is known."""
