"""The file systems that fsspec keeps for reuse."""

import sys
from typing import Any

from stoker.adapters.selftest import self_test


@self_test("fsspec", "its cache of file systems")
def instances_test() -> bool:
    return isinstance(sys.modules["fsspec"].AbstractFileSystem._cache, dict)


def async_file_systems() -> list[Any]:
    if "fsspec.asyn" not in sys.modules or instances_test.failure:
        return []
    classes = [sys.modules["fsspec.asyn"].AsyncFileSystem]
    for each in classes:
        classes += each.__subclasses__()
    return [instance for each in classes for instance in list(each._cache.values())]
