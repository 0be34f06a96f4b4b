"""Loaders pickled by version 0.1.0 look for `Cache` here."""

from stoker.cache.cache import Cache

__all__ = ["Cache"]
