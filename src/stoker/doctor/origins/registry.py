"""Remembers the origin of each loader that a watched script makes."""

import sys
from contextlib import suppress
from typing import Any

from torch.utils import data

from stoker.doctor.origins.flags import CommandLine
from stoker.doctor.origins.trace import LoaderOrigin, frames_from, origin_of_new
from stoker.doctor.source_lines import is_users_file, maker_of_loader


class Origins:
    def __init__(self, flags: CommandLine) -> None:
        self._flags = flags
        self._by_id: dict[int, LoaderOrigin] = {}  # of a loader, and of its Dataset
        self._by_stack: dict[
            object, LoaderOrigin
        ] = {}  # as a script may make a loader at every step

    def note(self, loader: Any, keywords: dict[str, Any]) -> None:
        """Call it from the loader's `__init__`."""
        origin = self._of_original(loader) or self._traced(loader, keywords)
        self._by_id[id(loader)] = self._by_id[id(loader.dataset)] = origin

    def of(self, loader: Any) -> LoaderOrigin:
        # A copy is not made by `__init__`.
        return self._by_id.get(id(loader)) or self._by_id.get(id(loader.dataset)) or LoaderOrigin()

    def _of_original(self, loader: Any) -> LoaderOrigin | None:
        """Lightning and Accelerate rebuild a loader, but the line to change is the first one's."""
        datasets = (loader.dataset, getattr(loader.dataset, "__dict__", {}).get("dataset"))
        for frame in frames_from(sys._getframe()):
            if is_users_file(frame.f_code.co_filename):
                break
            for each in list(frame.f_locals.values()):
                is_other = issubclass(type(each), data.DataLoader) and each is not loader
                if is_other and any(vars(each).get("dataset", each) is d for d in datasets):
                    return self.of(each)
        return None

    def _traced(self, loader: Any, keywords: dict[str, Any]) -> LoaderOrigin:
        stack = tuple((frame.f_code, frame.f_lasti) for frame in frames_from(sys._getframe()))
        key = (stack, type(loader), int(loader.num_workers))
        if key not in self._by_stack:
            self._by_stack[key] = LoaderOrigin(maker_of_loader())
            # Reading the script's attributes runs its code, which must not end it. Without an
            # origin, the advice is limited to `stoker run`.
            with suppress(Exception):
                self._by_stack[key] = origin_of_new(loader, keywords, self._flags)
        return self._by_stack[key]
