"""`requests.get` and `Session.get`."""

import copy
import io
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth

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

_ATTRIBUTES = frozenset(vars(requests.Session()))


class RequestsClient(RemoteClient):
    """Its requests go through copies of the session, which later changes to that do not reach."""

    step = "download by requests"

    def __init__(self, session: Any, options: dict[str, Any], redirects: bool = False) -> None:
        cls = requests.Session
        require_stock(requests.api.request, cls.get, cls.request, cls.send, HTTPAdapter.send)
        require_stock(cls.prepare_request, cls.merge_environment_settings)
        self._session = copy.deepcopy(session or cls())
        self._options, self._redirects = copy.deepcopy(options), redirects
        if session:
            self.connections_of_user = requests.adapters.DEFAULT_POOLSIZE
        self._idle: list[Any] = []
        self._by_host: dict[Any, tuple[Any, dict[str, Any]]] = {}
        for adapter in self._session.adapters.values():
            adapter.max_retries = urllib3.Retry(0, read=False)
        certificate = options.get("cert") or self._session.cert
        files = certificate if isinstance(certificate, tuple) else [certificate]
        super().__init__(_identity(self._session, options), environment_facts(*files))

    def send(
        self, method: str, location: str, headers: Mapping[str, str], most: int = MOST_BYTES
    ) -> ServerReply:
        try:
            session = self._idle.pop()
        except IndexError:
            session = copy.deepcopy(self._session)
        timeout = self._options.get("timeout") or TIMEOUT_SECONDS
        request, settings = self._prepare(location)
        request.method = method
        request.headers.update(headers)
        # A session's own `send` takes as long again, for redirects and cookies.
        send = session.send if self._redirects else session.get_adapter(request.url).send
        with send(request, timeout=timeout, **settings) as response:
            length = None if method == "HEAD" else response.headers.get("content-length")
            body = body_of(response.iter_content(1 << 20), length, most)
        self._idle.append(session)
        return _reply_of(response, location, body)

    def drop_connections(self) -> None:
        """In a fork, as they are the parent's."""
        self._idle = []

    def _prepare(self, location: str) -> tuple[Any, dict[str, Any]]:
        """The request and its settings. But for the URL, they are made once for each host."""
        session, options, host = self._session, self._options, urlsplit(location)[:2]
        # Cookies go by the path.
        if host not in self._by_host or session.cookies or options.get("cookies"):
            own = {name: options.get(name) for name in ("headers", "auth", "cookies")}
            request = session.prepare_request(requests.Request("GET", location, **own))
            proxies, verify, cert = map(options.get, ("proxies", "verify", "cert"))
            merge = session.merge_environment_settings
            known = request, merge(request.url, dict(proxies or {}), True, verify, cert)
            self._by_host[host] = known
        else:
            known = self._by_host[host]
        request = known[0].copy()
        request.prepare_url(location, session.params)
        return request, known[1]


def get(downloads: Downloads, url: str, params: Any = None, **options: Any) -> RemoteCall:
    return session_get(downloads, None, url, params=params, **options)


def session_get(downloads: Downloads, session: Any, url: str, **options: Any) -> RemoteCall:
    params, location = options.get("params"), url
    if type(url) is not str or (spelled(params) and session and session.params):
        raise Unsupported("its URL is put together in a way that Stoker does not follow")
    if params:
        location = _prepared(url, params).url
    key = (requests, _identity(session, options), spelled(options.get("timeout")))
    client = downloads.once(key, partial(RequestsClient, session, options))
    is_streamed = options.get("stream")
    if is_streamed is None and session:
        is_streamed = session.stream

    def call(downloads: Downloads) -> Any:
        if reply := downloads.find(client, location):
            return _response_of(reply, location, session, bool(is_streamed))
        response = (session or requests).get(url, **options)
        body, stream = (b"", response.raw) if is_streamed else (response.content, None)
        downloads.keep(client, location, _reply_of(response, location, body), stream)
        return response

    return RemoteCall(client, location, call, holds_connection=bool(is_streamed))


def _identity(session: Any, options: dict[str, Any]) -> Any:
    """It is read at every call, as a sample may set a header or a cookie."""
    given = [
        (name, _spelled_auth(value) if name == "auth" else spelled(value))
        for name, value in sorted(options.items())
        if name not in ("params", "timeout", "stream", "allow_redirects")
    ]
    if session is None:
        return tuple(given)
    adapters = session.adapters.values()
    is_stock = _ATTRIBUTES.issuperset(vars(session)) and not any(session.hooks.values())
    if not (is_stock and all(map(_is_stock_adapter, adapters))):
        raise Unsupported("its session has hooks or an adapter, which must see every request")
    cookies = [(each.domain, each.path, each.name, each.value) for each in session.cookies]
    settings = (session.params, session.proxies, session.verify, session.cert, session.trust_env)
    headers = [*session.headers.lower_items()]
    return *given, *headers, *cookies, spelled(settings), _spelled_auth(session.auth)


def _is_stock_adapter(adapter: Any) -> bool:
    is_plain = type(adapter) is HTTPAdapter and "send" not in vars(adapter)
    return is_plain and adapter.poolmanager.connection_pool_kw.keys() <= {"maxsize", "block"}


def _spelled_auth(auth: Any) -> Any:
    return spelled((auth.username, auth.password) if type(auth) is HTTPBasicAuth else auth)


def _prepared(url: str, params: Any) -> Any:
    request = requests.PreparedRequest()
    request.prepare_url(url, params)
    return request


def _reply_of(response: Any, location: str, body: bytes) -> ServerReply:
    # The URL itself is not kept, as it may be signed.
    details = [response.reason, response.url == location]
    headers = [*response.headers.items()]
    return ServerReply(response.status_code, headers, body, details, bool(response.history))


def _response_of(reply: ServerReply, location: str, session: Any, is_streamed: bool) -> Any:
    response, (reason, is_as_given) = requests.Response(), reply.details
    params = session and session.params
    request = requests.PreparedRequest() if is_as_given else _prepared(location, params)
    request.method, request.url = "GET", request.url or location
    request.headers = requests.structures.CaseInsensitiveDict()
    response.status_code, response.reason = reply.status, reason
    response.request, response.url = request, request.url
    response.headers.update(reply.headers)
    response.encoding = requests.utils.get_encoding_from_headers(response.headers)
    body = io.BytesIO(reply.body)
    if is_streamed:
        headers = dict(reply.headers)
        response.raw = urllib3.HTTPResponse(body, headers, 200, preload_content=False)
    else:
        response.raw = body
        _ = response.content
    return response
