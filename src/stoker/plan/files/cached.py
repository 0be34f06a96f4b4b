"""A `@stoker.cached` function that cloudpickle saved under version 0.1.0 looks here."""

from stoker.compiler.recorded.decorator import call_cached

__all__ = ["call_cached"]
