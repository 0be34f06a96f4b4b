"""What Stoker takes from other libraries' private internals: one file a library.

Each reliance has a self-test. No file imports an optional library before its user has.
"""
