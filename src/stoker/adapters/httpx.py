"""An httpx client's transports and default encoding."""

import sys
from typing import Any

from stoker.adapters.selftest import self_test


@self_test("httpx", "its clients' transports")
def transports_test() -> bool:
    httpx = sys.modules["httpx"]
    first, second = httpx.BaseTransport(), httpx.BaseTransport()
    client = httpx.Client(transport=first, mounts={"http://": second}, default_encoding="ascii")
    return _transports(client) == [first, second] and default_encoding_of(client) == "ascii"


def transports_of(client: Any) -> list[Any]:
    transports_test.require()
    return _transports(client)


def default_encoding_of(client: Any) -> Any:
    return client._default_encoding


def _transports(client: Any) -> list[Any]:
    return [client._transport, *filter(None, client._mounts.values())]
