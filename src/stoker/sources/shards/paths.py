"""Turns the `paths` of `Shards` into one path or URL for each archive."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Set
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import bracex

from stoker.sources.shards.files import SCHEMES, Connections, retried, without_secrets

MOST_SHARDS = 1_000_000
_SUFFIXES = (".tar", ".zip")


def expanded(paths: Any, connections: Connections) -> list[str]:
    if isinstance(paths, Set):
        raise TypeError("paths is a set, whose order changes from run to run. Pass a list.")
    found: list[str] = []
    for each in (
        paths if isinstance(paths, Iterable) and not isinstance(paths, (str, bytes)) else [paths]
    ):
        if not isinstance(each, (str, bytes, os.PathLike)):
            raise TypeError(
                f"paths should be a path, a URL or a list of them, but got {each!r:.80}"
            )
        for pattern in _without_braces(os.fsdecode(each)):
            if not (matches := _matches(pattern, connections)):
                raise FileNotFoundError(f"No file matches {pattern!r}. Check the paths.")
            found += matches
    if not found:
        raise ValueError("paths is empty. Pass at least one tar or zip file.")
    return found


def _without_braces(pattern: str) -> list[str]:
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    ranges = re.findall(r"\{(\d+)\.\.(\d+)\}", pattern)
    try:
        # It would count a long range out before it refused it.
        if all(abs(int(last) - int(first)) < MOST_SHARDS for first, last in ranges):
            return bracex.expand(pattern, keep_escapes=True, limit=MOST_SHARDS)
    except bracex.ExpansionLimitException:
        pass
    name = without_secrets(pattern) if pattern.startswith(SCHEMES) else pattern
    raise ValueError(f"{name!r} names over {MOST_SHARDS:,} files, which is the limit.")


def _matches(pattern: str, connections: Connections) -> list[str]:
    if pattern.startswith("s3://") and (glob.has_magic(pattern) or pattern.endswith("/")):
        return sorted(_listed(pattern, connections))
    if pattern.startswith(SCHEMES):
        return [pattern]
    if scheme := re.match(r"[a-z][a-z0-9+]+://|pipe:", pattern.removeprefix("file://")):
        raise ValueError(
            f"Shards reads local files and http, https and s3 URLs, but not {scheme[0]!r}. "
            "Most stores have an https URL for each object, or an endpoint that speaks S3."
        )
    path = os.path.abspath(os.path.expanduser(pattern.removeprefix("file://")))
    if os.path.isdir(path):
        names = glob.glob(os.path.join(glob.escape(path), "**", "*"), recursive=True)
        return sorted(filter(_is_archive, names))
    if os.path.exists(path):
        return [path]
    # The working directory's own name is no pattern.
    names = glob.glob(os.path.expanduser(pattern.removeprefix("file://")), recursive=True)
    return sorted(map(os.path.abspath, filter(os.path.isfile, names)))


def _listed(pattern: str, connections: Connections) -> Iterator[str]:
    wanted, token = pattern.removeprefix("s3://"), ""
    start, client = re.split(r"[*?[]", wanted)[0], connections.client(is_s3=True)
    if "/" not in start:
        raise ValueError(f"{pattern!r} has a pattern in its bucket's name. Name the bucket.")
    while True:
        stamps, token = retried(pattern, partial(client.list_objects, start, token))
        yield from (f"s3://{each}" for each in stamps if _fits(each, wanted))
        if not token:
            return


def _fits(location: str, pattern: str) -> bool:
    """As for local files, only `**` reaches into folders."""
    if pattern.endswith("/"):
        return _is_archive(location)
    is_as_deep = "**" in pattern or location.count("/") == pattern.count("/")
    is_hidden = location.rpartition("/")[2].startswith(".")
    return is_as_deep and not is_hidden and fnmatchcase(location, pattern.replace("**/", "*"))


def _is_archive(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES) and not os.path.basename(path).startswith(".")
