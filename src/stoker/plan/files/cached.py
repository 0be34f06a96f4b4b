"""A `@stoker.cached` function that cloudpickle saved under version 0.1.0 looks here."""

from stoker.cache.decorator import call_cached

__all__ = ["call_cached"]
