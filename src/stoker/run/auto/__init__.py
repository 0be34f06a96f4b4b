"""`num_workers="auto"`: how many workers help, and whether any may be used."""
