"""The calls that download an object. `tests/ops/test_remote.py` makes them against servers."""

from functools import partial
from importlib import import_module
from typing import Any

from stoker.ops import op
from stoker.ops.objects import objects
from stoker.ops.op import Body, Effect


def _traits(module: str, name: str, body: Body | None = None) -> dict[str, Any]:
    def fetch(*args: Any, **options: Any) -> Any:
        return getattr(import_module(f"stoker.ops.remote.{module}"), name)(*args, **options)

    return {"effect": Effect.FETCH, "fetch": fetch, "body": body, "traced": False}


_HEADERS = "headers={'Accept': '*/*'}, auth=('user', 'word'), params={'a': 1}, timeout=5"
_REQUESTS = (
    f"{_HEADERS}, cookies={{'b': '2'}}, allow_redirects=True, stream=False",
    "proxies={}, verify=True, cert=None, stream=True",
)
op.function(
    "requests.api",
    "get",
    *("url, {'a': 1}", *(f"url=url, {each}" for each in _REQUESTS)),
    **_traits("requests", "get", Body.RESPONSE),
)
op.method(
    objects("requests.sessions.Session"),
    "get",
    *("session, url", *(f"session, url=url, {each}" for each in _REQUESTS)),
    **_traits("requests", "session_get", Body.RESPONSE),
)

_HTTPX = f"url=url, {_HEADERS}, follow_redirects=True"
op.function("httpx", "get", "url", _HTTPX, **_traits("httpx", "get", Body.RESPONSE))
op.method(
    objects("httpx.Client"),
    "get",
    *("httpx_client, url", f"httpx_client, {_HTTPX}"),
    **_traits("httpx", "client_get", Body.RESPONSE),
)

op.function(
    "urllib.request",
    "urlopen",
    *("url, timeout=5", "url=urllib.request.Request(url, headers={'Accept': '*/*'})"),
    **_traits("urllib", "urlopen", Body.STREAM),
)

_of_boto = partial(op.method, objects("botocore.client.BaseClient"))
_of_boto(
    "get_object",
    "s3, Bucket=bucket, Key=key, RequestPayer='requester'",
    **_traits("s3", "get_object", Body.MAPPING),
)
_of_boto(
    "download_fileobj",
    *("s3, bucket, key, buffer", "s3, Bucket=bucket, Key=key, Fileobj=buffer"),
    **_traits("s3", "download_fileobj"),
)

op.function(
    "fsspec.core",
    "open",
    *("url, 'rb'", "urlpath=s3_url, mode='rb', **s3_options"),
    **_traits("fsspec", "open_url", Body.OPENER),
)
for _class, _given in {
    "fsspec.implementations.http.HTTPFileSystem": "http_fs, url",
    "s3fs.core.S3FileSystem": "s3_fs, s3_url",
}.items():
    _of_fs = partial(op.method, objects(_class))
    _of_fs("cat", _given, **_traits("fsspec", "cat", Body.BYTES))
    _of_fs("cat_file read_bytes", _given, **_traits("fsspec", "cat_file", Body.BYTES))
    _of_fs(
        "open",
        f"{_given}, 'rb'",
        f"{_given}, mode='rb'",
        **_traits("fsspec", "open_file", Body.STREAM),
    )
