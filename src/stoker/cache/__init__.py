"""Entries under one key and one layout, in shared memory and on disk, and stamps of files."""
