"""Tools that examine a loader."""
