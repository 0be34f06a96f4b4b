"""Reads the `__getitem__` that a user wrote, and plans it like a library's.

`syntax` walks the source and `tracer` turns it into `terms`. Those become whole-batch `columns`,
or a `sample` program. A function that cannot be read is called as it is, by `substitute`.
"""
