"""A server's reply, and whether a later change to its object could be noticed."""

import io
from collections.abc import Callable, Iterable
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property
from typing import Any, NamedTuple

from stoker.errors import Unsupported

# A larger object is never cached or read ahead.
MOST_BYTES = 64 << 20
# `Last-Modified` counts whole seconds, so a younger object could change without it.
SETTLING_SECONDS = 2
_OF_REMOTE_FILES = (
    *("path", "fs", "full_name", "details", "info", "blocksize"),
    *("url", "bucket", "key", "version_id", "metadata", "getxattr"),
)


class TooLarge(Unsupported):
    """The body was left unread."""


class ServerReply(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes = b""
    details: Any = None  # JSON, with whatever else the library's own result has
    was_redirected: bool = False

    def header(self, name: str) -> str:
        """`name` is in lower case."""
        return ", ".join([value for key, value in self.headers if key.lower() == name])

    @property
    def etag(self) -> str:
        """Empty for a weak one, which does not promise equal bytes."""
        return "" if (etag := self.header("etag")).startswith("W/") else etag

    @property
    def modified(self) -> int | None:
        return _seconds(self.header("last-modified"))

    @property
    def is_settled(self) -> bool:
        """Whether a change from now on would show in its stamp."""
        now, modified = _seconds(self.header("date")), self.modified
        return bool(self.etag) or bool(now and modified and now - modified >= SETTLING_SECONDS)

    @property
    def stamp(self) -> str:
        if self.etag:
            return stamp_of_version(self.etag, self.modified)
        return f"{self.modified} {self.header('content-length')}"

    @property
    def forbids_storing(self) -> bool:
        return "no-store" in self.header("cache-control").lower()

    @property
    def is_busy(self) -> bool:
        """Whether the server has failed for now, perhaps under too many requests."""
        return self.status in (408, 429) or self.status >= 500

    def why_not_kept(self, has_body: bool = True) -> str | None:
        """Without `has_body`, that is still to be read from a stream."""
        if self.status != 200 or self.was_redirected:
            return "a reply was an error or a redirect"
        if self.forbids_storing or "*" in self.header("vary"):
            return "the server forbids caching"
        if self.header("set-cookie"):
            return "the server sets a cookie"
        if self.header("content-encoding") not in ("", "identity"):
            return "the server compresses its replies"
        if not self.is_settled:
            return "a reply has no ETag or Last-Modified, by which to notice a change"
        length = self.header("content-length")
        is_chunked = has_body and self.header("transfer-encoding").lower() == "chunked"
        if not (is_chunked or length.isdecimal()):
            # So one that was cut short could not be told from a whole one.
            return "a reply does not say how long it is"
        if (len(self.body) if has_body else int(length)) > MOST_BYTES:
            return f"an object is larger than {MOST_BYTES >> 20} MiB"
        is_whole = not has_body or length in ("", str(len(self.body)))
        return None if is_whole else "a reply was cut short"


class Refused(Exception):
    """A listing has been answered with an error."""

    def __init__(self, reply: ServerReply) -> None:
        self.reply = reply


def stamp_of_version(etag: str, modified: int | None) -> str:
    """The time counts too, as S3 keeps the ETag when only an object's metadata changes."""
    return f"{etag} {modified}"


def _seconds(date: str) -> int | None:
    try:
        return mktime_tz(parts) if date and (parts := parsedate_tz(date)) else None
    except (ValueError, OverflowError):
        return None


def body_of(chunks: Iterable[bytes], length: str | None, most: int) -> bytes:
    """`length` is what the server announced."""
    parts, size = [], 0
    if length and int(length) > most:
        raise TooLarge
    for chunk in chunks:
        if (size := size + len(chunk)) > most:
            raise TooLarge
        parts.append(chunk)
    return b"".join(parts)


class FetchedFile(io.BytesIO):
    """Stands for one of fsspec's files, which is opened only if an attribute needs that."""

    def __init__(self, body: bytes, open_remote: Callable[[], Any]) -> None:
        super().__init__(body)
        vars(self).update(size=len(body), mode="rb")
        self._open_remote = open_remote

    def read(self, length: int | None = -1) -> bytes:
        return super().read(length)

    def writable(self) -> bool:
        return False

    @cached_property
    def _remote(self) -> Any:
        return self._open_remote()

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_REMOTE_FILES:
            raise AttributeError(name)
        return getattr(self._remote, name)
