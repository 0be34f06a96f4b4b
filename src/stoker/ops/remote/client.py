"""What the cache needs of a user's client, and what the client's calls need of the cache."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, Protocol, TypeVar

from stoker.errors import Unsupported
from stoker.ops.remote.replies import MOST_BYTES, ServerReply, TooLarge
from stoker.state.code import package_of

T = TypeVar("T")

# For Stoker's own requests, where the user's call has no timeout.
TIMEOUT_SECONDS = 20.0


class RemoteClient:
    """One identity: a user's client, with all that could change what a server gives it."""

    connections = 32  # how many requests it may have in flight
    connections_of_user = connections  # the same for the user's own object, if that has fewer
    # False if it may hold a certificate or a proxy that cannot be seen. Then its name proves
    # nothing, and the server is asked at every read.
    is_known = True
    can_list = False
    step = "download"  # for `explain()`

    def __init__(self, *facts: object) -> None:
        """The facts include credentials, so only their one-way hash is kept."""
        self.name = hashlib.sha256(ascii((type(self).__name__, facts)).encode()).digest()[:16]
        self.too_large: set[str] = set()

    def send(
        self, method: str, location: str, headers: Mapping[str, str], most: int = MOST_BYTES
    ) -> ServerReply:
        """A request of Stoker's own, from any thread. It is made once, and draws nothing."""
        raise NotImplementedError

    def list_page(self, folder: str, token: str) -> tuple[dict[str, str], str]:
        """The stamps of some of a folder's objects, by location, and the next page's token."""
        raise NotImplementedError


class Downloads(Protocol):
    """One loader's remote reads in one process and epoch."""

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """A client. It is made once an epoch for each key."""

    def find(self, client: RemoteClient, location: str) -> ServerReply | None:
        """The object as it is in this epoch; None if the user's own call must get it."""

    def keep(
        self, client: RemoteClient, location: str, reply: ServerReply, stream: Any = None
    ) -> None:
        """With a `stream`, the reply's body is still to be read from that."""


class RemoteCall(NamedTuple):
    """A call of the user's that downloads one object."""

    client: RemoteClient
    location: str
    make: Callable[[Downloads], Any]  # gives what the call would
    # For a call that only prepares the download: it gives the result, from a way to `make` it.
    defer: Callable[[Callable[[], Any]], Any] | None = None
    # Its result holds one of a pool's connections until it is read, so it cannot wait its turn.
    holds_connection: bool = False


def download(
    downloads: Downloads, client: RemoteClient, location: str, most: int = MOST_BYTES
) -> bytes | None:
    """For a call that shows no headers, so that Stoker must make the request.

    None if that fails in any way. The user's call is then made, and fails in its own way.
    """
    if reply := downloads.find(client, location):
        return reply.body
    if location in client.too_large:
        return None
    try:
        reply = client.send("GET", location, {}, most)
    except Exception as error:
        if isinstance(error, TooLarge):
            client.too_large.add(location)
        return None
    downloads.keep(client, location, reply)
    return reply.body if reply.status == 200 else None


def require_stock(*functions: Any) -> None:
    """Each must be its library's own: a patch may see every request, or answer it."""
    for each in functions:
        home = type(each) is FunctionType and package_of(each.__globals__.get("__name__"))
        if home not in _LIBRARIES or package_of(each.__module__) not in _LIBRARIES:
            raise Unsupported("its library is patched")


_LIBRARIES = ("requests", "httpx", "urllib", "botocore", "aiobotocore", "fsspec", "s3fs")


def spelled(value: Any) -> Any:
    """An option's value, for an identity. It refuses one that could hold code or hidden state."""
    if type(value) in (str, bytes, int, float, bool, type(None)):
        return value
    if isinstance(value, (tuple, list)):
        return tuple(map(spelled, value))
    if isinstance(value, Mapping):
        return tuple((spelled(key), spelled(each)) for key, each in value.items())
    raise Unsupported(f"it is given a {type(value).__name__}, which Stoker cannot see into")


def environment_facts(*files: Any) -> list[Any]:
    """The proxies and passwords that libraries take from outside, and these certificate files."""
    facts: list[Any] = sorted(each for each in os.environ.items() if "_proxy" in each[0].lower())
    for path in (os.environ.get("NETRC"), "~/.netrc", "~/_netrc", *files):
        with suppress(OSError, TypeError, RuntimeError):
            facts.append(Path(path).expanduser().read_bytes())  # type: ignore[arg-type]
    return facts


def chunks_of(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(lambda: read(1 << 20), b"")
