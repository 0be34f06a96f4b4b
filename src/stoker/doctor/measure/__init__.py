"""Watches a loop, and times its loader's stages and variants."""
