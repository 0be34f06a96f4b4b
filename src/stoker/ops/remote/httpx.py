"""`httpx.get` and `Client.get`."""

from collections.abc import Mapping
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import httpx

from stoker.adapters.httpx import default_encoding_of, transports_of
from stoker.errors import Unsupported
from stoker.ops.remote.client import (
    TIMEOUT_SECONDS,
    Downloads,
    RemoteCall,
    RemoteClient,
    environment_facts,
    require_stock,
    spelled,
)
from stoker.ops.remote.replies import MOST_BYTES, ServerReply, body_of

_NOT_OF_IDENTITY = ("params", "timeout", "follow_redirects")


class HttpxClient(RemoteClient):
    connections = 20  # as many as httpx keeps alive

    step = "download by httpx"

    def __init__(self, own: Any, options: dict[str, Any], identity: Any, is_secure: bool) -> None:
        """`own` is the user's `httpx.Client`, or None for `httpx.get`."""
        cls = httpx.Client
        require_stock(cls.get, cls.request, cls.send, httpx.HTTPTransport.handle_request)
        self._own = own
        if own:
            transports = transports_of(own)
            if any(type(each) is not httpx.HTTPTransport for each in transports):
                raise Unsupported("its client has a transport of its own")
            # Further transports are proxies.
            self.is_known = len(transports) == 1 and not is_secure
        # Copies, as the user's client may change while a request is in flight.
        self._headers = httpx.Headers((own or self._client).headers)
        self._headers.update(options.get("headers") or {})
        self._cookies = httpx.Cookies(own and own.cookies)
        self._auth = options.get("auth", own and own.auth) or httpx.Auth()
        super().__init__(identity, environment_facts())

    @cached_property
    def _client(self) -> Any:
        return self._own or httpx.Client()

    def send(
        self, method: str, location: str, headers: Mapping[str, str], most: int = MOST_BYTES
    ) -> ServerReply:
        try:
            return self._send(method, location, headers, most)
        except Exception:
            if self._client.is_closed:
                raise Unsupported("the client is closed") from None
            raise

    def _send(
        self, method: str, location: str, headers: Mapping[str, str], most: int
    ) -> ServerReply:
        request = httpx.Request(method, location, headers=self._headers, cookies=self._cookies)
        request.headers.update(headers)
        request.extensions["timeout"] = httpx.Timeout(TIMEOUT_SECONDS).as_dict()
        response = self._client.send(request, stream=True, auth=self._auth, follow_redirects=False)
        try:
            length = None if method == "HEAD" else response.headers.get("content-length")
            return _reply_of(response, body_of(response.iter_bytes(), length, most))
        finally:
            response.close()


def get(downloads: Downloads, url: Any, **options: Any) -> RemoteCall:
    return client_get(downloads, None, url, **options)


def client_get(downloads: Downloads, own: Any, url: Any, **options: Any) -> RemoteCall:
    identity, build = _identity(own, options), own.build_request if own else httpx.Request
    spelled(options.get("params"))
    request = build("GET", url, params=options.get("params"), headers=options.get("headers"))
    location, is_secure = str(request.url), request.url.scheme == "https"
    make = partial(HttpxClient, own, options, identity, is_secure)
    client = downloads.once((httpx, own, identity, is_secure), make)

    def call(downloads: Downloads) -> Any:
        if reply := downloads.find(client, location):
            return _response_of(reply, request, own)
        response = (own or httpx).get(url, **options)
        downloads.keep(client, location, _reply_of(response, response.content))
        return response

    return RemoteCall(client, location, call)


def _identity(own: Any, options: dict[str, Any]) -> Any:
    given = [(n, spelled(each)) for n, each in sorted(options.items()) if n not in _NOT_OF_IDENTITY]
    if own is None:
        return tuple(given)
    is_stock = type(own) is httpx.Client and vars(own).keys().isdisjoint(("get", "request", "send"))
    has_code = any(own.event_hooks.values()) or type(own.auth) not in (type(None), httpx.BasicAuth)
    if has_code or own.is_closed or not is_stock:
        raise Unsupported("its client has hooks or an auth class, which must see every request")
    cookies = [(each.domain, each.path, each.name, each.value) for each in own.cookies.jar]
    return *given, *own.headers.raw, *cookies, own.auth and spelled(vars(own.auth))


def _reply_of(response: Any, body: bytes) -> ServerReply:
    headers = [(n.decode("latin-1"), value.decode("latin-1")) for n, value in response.headers.raw]
    details = [response.reason_phrase, response.http_version]
    return ServerReply(response.status_code, headers, body, details, bool(response.history))


def _response_of(reply: ServerReply, request: Any, own: Any) -> Any:
    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in reply.headers]
    reason, version = (each.encode() for each in reply.details)
    response = httpx.Response(
        reply.status,
        headers=headers,
        stream=httpx.ByteStream(reply.body),
        request=request,
        extensions={"reason_phrase": reason, "http_version": version},
    )
    response.default_encoding = default_encoding_of(own) if own else "utf-8"
    response.read()
    response.elapsed = timedelta(0)
    return response
