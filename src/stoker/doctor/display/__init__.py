"""Shows a profile in the terminal and as HTML."""
