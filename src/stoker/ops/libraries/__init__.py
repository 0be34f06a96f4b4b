"""The records, one file for each library. Every file here is loaded, and may import no library
that Stoker does not require. `stoker.ops.op.Op` explains the fields.
"""
