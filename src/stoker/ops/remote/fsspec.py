"""fsspec's `open`, `cat` and `cat_file`, on its file systems for HTTP and S3."""

import copy
import glob
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import fsspec
import fsspec.asyn
import fsspec.core

from stoker.errors import Unsupported
from stoker.ops.remote.client import (
    TIMEOUT_SECONDS,
    Downloads,
    RemoteCall,
    RemoteClient,
    download,
    environment_facts,
    require_stock,
    spelled,
)
from stoker.ops.remote.replies import MOST_BYTES, FetchedFile, ServerReply, TooLarge

# fsspec itself fetches this much at a file's first read. Of a larger one, little may be needed.
_MOST_OPENED_BYTES = 5 << 20
# The arguments of `fsspec.open` that are for its `OpenFile`, with their defaults.
_LAYERS = {"compression": None, "encoding": "utf8", "errors": None, "newline": None}


class AiohttpClient(RemoteClient):
    step = "download by fsspec"

    def __init__(self, fs: Any) -> None:
        if fs.get_client is not import_module("fsspec.implementations.http").get_client:
            raise Unsupported("its file system makes its own client")
        self._fs, self._session = fs, fsspec.asyn.sync(fs.loop, fs.set_session)
        # A copy, as the file system's may change while a request is in flight.
        self._options, self._cookies = copy.deepcopy(fs.kwargs), self._cookies_now()
        super().__init__(_http_options(fs), self._cookies, environment_facts())

    def _cookies_now(self) -> list[Any]:
        return [(each["domain"], each.key, each.value) for each in list(self._session.cookie_jar)]

    def require_same_cookies(self) -> None:
        if (
            self._cookies or len(self._session.cookie_jar)
        ) and self._cookies_now() != self._cookies:
            raise Unsupported("its cookies have changed in this epoch")

    def send(
        self, method: str, location: str, headers: Mapping[str, str], most: int = MOST_BYTES
    ) -> ServerReply:
        fs, arguments = self._fs, (method, location, headers, most)
        return fsspec.asyn.sync(fs.loop, self._send, *arguments, timeout=TIMEOUT_SECONDS)  # type: ignore[no-any-return]

    async def _send(self, method: str, location: str, headers: Any, most: int) -> ServerReply:
        self.require_same_cookies()
        options, url = self._options, self._fs.encode_url(location)
        options = {**options, "headers": {**options.get("headers", {}), **headers}}
        async with self._session.request(method, url, **options) as response:
            body = bytearray()
            if method != "HEAD" and (response.content_length or 0) > most:
                raise TooLarge
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > most:
                    raise TooLarge
            headers = [(str(name), value) for name, value in response.headers.items()]
            return ServerReply(response.status, headers, bytes(body), None, bool(response.history))


def _http_options(fs: Any) -> Any:
    options = {**fs.kwargs, **{f"client {name}": each for name, each in fs.client_kwargs.items()}}
    return spelled([fs.encoded, {n: each for n, each in options.items() if "timeout" not in n}])


def _locate(downloads: Downloads, fs: Any, path: Any) -> tuple[RemoteClient, str]:
    cls = type(fs)
    if type(path) is not str or fs.asynchronous or "open" in vars(fs):
        raise Unsupported("it is not a plain read of one file")
    require_stock(cls.open, *(vars(fs)[name] for name in ("cat", "cat_file")))
    if cls.__module__ == "s3fs.core":
        return import_module("stoker.ops.remote.s3fs").locate(downloads, fs, path)  # type: ignore[no-any-return]
    if cls.__module__ != "fsspec.implementations.http":
        raise Unsupported("only fsspec's file systems for HTTP and S3 are cached")
    client = downloads.once((id(fs), _http_options(fs)), partial(AiohttpClient, fs))
    client.require_same_cookies()
    return client, path


def cat_file(downloads: Downloads, fs: Any, path: Any) -> RemoteCall:
    client, location = _locate(downloads, fs, path)
    return RemoteCall(
        client, location, lambda to: download(to, client, location) or fs.cat_file(path)
    )


def cat(downloads: Downloads, fs: Any, path: Any) -> RemoteCall:
    client, location = _locate(downloads, fs, path)
    if glob.has_magic(path):
        raise Unsupported("its path may be a pattern")
    return RemoteCall(client, location, lambda to: download(to, client, location) or fs.cat(path))


def open_file(downloads: Downloads, fs: Any, path: Any, mode: str = "rb") -> RemoteCall:
    client, location = _locate(downloads, fs, path)
    if mode != "rb":
        raise Unsupported('its mode is not "rb"')

    def call(downloads: Downloads) -> Any:
        body = download(downloads, client, location, _MOST_OPENED_BYTES)
        return FetchedFile(body, partial(fs.open, path)) if body else fs.open(path, mode)

    return RemoteCall(client, location, call)


def open_url(downloads: Downloads, urlpath: Any, mode: str = "rb", **options: Any) -> RemoteCall:
    """It gives an `OpenFile`, which opens its file later, and adds text and decompression."""
    if type(urlpath) is not str or not urlpath.startswith(("http://", "https://", "s3://")):
        raise Unsupported("only fsspec's file systems for HTTP and S3 are cached")
    is_pattern = glob.has_magic(urlpath) and options.get("expand", fsspec.core.DEFAULT_EXPAND)
    if mode not in ("rb", "r", "rt") or "::" in urlpath or is_pattern or options.get("protocol"):
        raise Unsupported("it is not a plain read of one file")
    # To find a URL's file system takes as long as all the rest of a warm sample.
    key = (fsspec, urlpath.partition(":")[0], spelled(options))
    fs = downloads.once(key, lambda: fsspec.open(urlpath, mode, **options).fs)
    path = urlpath.removeprefix("s3://").rstrip("/") if urlpath.startswith("s3") else urlpath

    def defer(make: Callable[[], Any]) -> Any:
        layers = {name: options.get(name, usual) for name, usual in _LAYERS.items()}
        return fsspec.core.OpenFile(_CachedFileSystem(fs, path, make), path, mode, **layers)

    return open_file(downloads, fs, path)._replace(defer=defer)


class _CachedFileSystem:
    def __init__(self, fs: Any, path: str, make: Callable[[], Any]) -> None:
        self._fs, self._path, self._make = fs, path, make

    def open(self, path: Any, mode: str = "rb", **options: Any) -> Any:
        is_same = (path, mode, options) == (self._path, "rb", {})
        return self._make() if is_same else self._fs.open(path, mode, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fs, name)

    def __reduce__(self) -> Any:
        return self._fs.__reduce__()
