"""`urllib.request.urlopen`."""

import copy
import http.client
import io
import types
import urllib.error
import urllib.request
from collections.abc import Mapping
from functools import partial
from typing import Any

from stoker.adapters.cpython import has_ssl_context, installed_opener
from stoker.errors import Unsupported
from stoker.ops.remote.client import (
    TIMEOUT_SECONDS,
    Downloads,
    RemoteCall,
    RemoteClient,
    chunks_of,
    require_stock,
    spelled,
)
from stoker.ops.remote.replies import MOST_BYTES, ServerReply, body_of


class UrllibClient(RemoteClient):
    step = "download by urllib"

    def __init__(self, headers: Any, is_secure: bool) -> None:
        require_stock(urllib.request.OpenerDirector.open, urllib.request.HTTPHandler.http_open)
        stock: Any = urllib.request.build_opener()
        own, self._headers = installed_opener() or stock, dict(headers)
        handlers, kinds = own.handlers, {urllib.request.ProxyHandler}
        if not set(map(type, handlers)) <= kinds.union(map(type, stock.handlers)):
            raise Unsupported("its opener has a handler, which must see every request")
        self.is_known = not (is_secure and installed_opener() and has_ssl_context(handlers))
        proxies = [each.proxies for each in handlers if type(each) in kinds]
        # A copy, as the user's opener may change while a request is in flight.
        self._opener = urllib.request.OpenerDirector()
        self._opener.addheaders = list(own.addheaders)
        for each in handlers:
            is_proxy = type(each) in kinds
            self._opener.add_handler(
                type(each)(dict(each.proxies)) if is_proxy else copy.copy(each)
            )
        super().__init__(headers, spelled([own.addheaders, proxies]))

    def send(
        self, method: str, location: str, headers: Mapping[str, str], most: int = MOST_BYTES
    ) -> ServerReply:
        request = urllib.request.Request(location, method=method)
        for name, value in {**self._headers, **headers}.items():
            request.add_unredirected_header(name, value)
        try:
            response = self._opener.open(request, timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            with error:
                return ServerReply(
                    error.code, error.headers.items(), was_redirected=error.url != location
                )
        with response:
            length = None if method == "HEAD" else response.headers["content-length"]
            return _reply_of(response, location, body_of(chunks_of(response.read), length, most))


def urlopen(downloads: Downloads, url: Any, **options: Any) -> RemoteCall:
    location, headers = url, ()
    if type(url) is urllib.request.Request and url.get_method() == "GET" and url.data is None:
        location, headers = url.full_url, spelled(url.header_items())
        if url.has_proxy():
            raise Unsupported("its request has a proxy of its own")
    if type(location) is not str or not location.startswith(("http://", "https://")):
        raise Unsupported("it is not a GET of an http or https URL")
    is_secure, opener = location.startswith("https"), installed_opener()
    key = (urllib, headers, is_secure, opener, opener and spelled(opener.addheaders))
    client = downloads.once(key, partial(UrllibClient, headers, is_secure))

    def call(downloads: Downloads) -> Any:
        if reply := downloads.find(client, location):
            return _response_of(reply, location)
        response = urllib.request.urlopen(url, **options)
        downloads.keep(client, location, _reply_of(response, location, b""), response)
        return response

    return RemoteCall(client, location, call)


def _reply_of(response: Any, location: str, body: bytes) -> ServerReply:
    details = [response.reason, response.version]
    return ServerReply(
        response.status, response.headers.items(), body, details, response.url != location
    )


def _response_of(reply: ServerReply, location: str) -> Any:
    file = io.BufferedReader(io.BytesIO(reply.body))  # type: ignore[type-var]
    connection: Any = types.SimpleNamespace(makefile=lambda _: file)
    response: Any = http.client.HTTPResponse(connection)
    response.headers = http.client.HTTPMessage()
    for name, value in reply.headers:
        response.headers[name] = value
    response.status = response.code = reply.status
    response.reason, response.version = reply.details
    response.msg, response.url = response.reason, location
    response.length, response.chunked, response.will_close = len(reply.body), False, True
    return response
