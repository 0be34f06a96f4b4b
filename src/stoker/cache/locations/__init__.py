"""Reads that may have to wait: of a URL, of an archive's member, of a file on a slow mount."""
