"""The clients through which a sample may download an object, one file for each library.

These modules import their libraries, so `libraries/remote.py` imports each at its first use.
"""
