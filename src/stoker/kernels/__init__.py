"""Compiled loops, and how they are built, loaded and spread over threads."""
