"""Keeps whole samples: watches what each reads and calls, and checks those reads at each hit."""
