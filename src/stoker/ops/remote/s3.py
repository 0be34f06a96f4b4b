"""boto3's `get_object` and `download_fileobj`, and what s3fs shares with them."""

import io
import json
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import unquote_plus
from xml.etree import ElementTree

import botocore.client
import botocore.credentials
import botocore.endpoint
import botocore.httpsession
from botocore.exceptions import ClientError
from botocore.response import StreamingBody
from dateutil.tz import tzutc

from stoker.adapters.botocore import api_call_of, credentials_of, handlers_of
from stoker.errors import Unsupported
from stoker.ops.remote.client import (
    Downloads,
    RemoteCall,
    RemoteClient,
    chunks_of,
    download,
    environment_facts,
    require_stock,
    spelled,
)
from stoker.ops.remote.replies import MOST_BYTES, Refused, ServerReply, body_of, stamp_of_version
from stoker.state.code import package_of

_STOCK = ("botocore", "boto3", "s3transfer", "aiobotocore", "s3fs", "stoker")
_PARAMETERS = {"If-None-Match": "IfNoneMatch", "If-Match": "IfMatch", "Range": "Range"}
# Set during a request of Stoker's own. The handlers below leave the user's requests alone.
_is_ours = ContextVar("is_ours", default=False)
# Credentials that refresh themselves stay one identity: that of the first keys that were seen.
_first_keys: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class S3Client(RemoteClient):
    """A location is "bucket/key". botocore's clients are safe on several threads."""

    can_list = True

    step = "download by boto3"

    def __init__(self, own: Any, options: Mapping[str, Any]) -> None:
        self._own, self._options, meta = own, dict(options), own.meta
        if meta.service_model.service_name != "s3":
            raise Unsupported("its client is not one for S3")
        require_stock(
            botocore.httpsession.URLLib3Session.send, botocore.endpoint.Endpoint.make_request
        )
        require_stock(type(own).get_object, api_call_of(own))
        for handler in handlers_of(own, "GetObject"):
            module = getattr(getattr(handler, "func", handler), "__module__", "")
            if package_of(module) not in _STOCK or module == "botocore.stub":
                raise Unsupported("its client has an event handler, which must see every request")
        meta.events.register_first("needs-retry.s3", _never_retry, "stoker-retry")
        meta.events.register("before-parse.s3.ListObjectsV2", _parse_listing, "stoker-listing")
        config, self.endpoint = meta.config, meta.endpoint_url
        self.connections = min(config.max_pool_connections, self.connections)
        settings = (config.proxies, config.client_cert, config.s3, options)
        is_signed = config.signature_version is not botocore.UNSIGNED
        place = (self.endpoint, meta.region_name, spelled(settings))
        super().__init__(place, is_signed and self._keys(), environment_facts())

    def send(
        self, method: str, location: str, headers: Mapping[str, str], most: int = MOST_BYTES
    ) -> ServerReply:
        bucket, _, key = location.partition("/")
        given = {_PARAMETERS[name]: value for name, value in headers.items() if name in _PARAMETERS}
        operation = "head_object" if method == "HEAD" else "get_object"
        try:
            result = self._ask(operation, Bucket=bucket, Key=key, **given)
        except ClientError as error:
            return _reply_of(error.response, b"")
        return _reply_of(result, self._read(result, most) if "Body" in result else b"")

    def list_page(self, folder: str, token: str) -> tuple[dict[str, str], str]:
        return self.list_objects(folder, token, Delimiter="/")

    def list_objects(self, start: str, token: str, **options: str) -> tuple[dict[str, str], str]:
        """A page of the objects whose locations begin with `start`."""
        bucket, _, prefix = start.partition("/")
        options.update({"ContinuationToken": token} if token else {}, EncodingType="url")
        try:
            result = self._ask("list_objects_v2", Bucket=bucket, Prefix=prefix, **options)
        except ClientError as error:
            raise Refused(_reply_of(error.response, b"")) from None
        stamps = {f"{bucket}/{key}": stamp for key, stamp in result["Stamps"].items()}
        return stamps, result["Following"]

    def drop_connections(self) -> None:
        """In a fork, as they are the parent's."""
        self._own.close()

    def _ask(self, operation: str, **parameters: Any) -> Any:
        before = _is_ours.set(True)
        try:
            return self._finish(
                partial(getattr(self._own, operation), **self._options, **parameters)
            )
        finally:
            _is_ours.reset(before)

    def _keys(self) -> Any:
        if (credentials := credentials_of(self._own)) is None:
            return None
        keys = tuple(self._finish(credentials.get_frozen_credentials))
        refreshes = isinstance(credentials, botocore.credentials.RefreshableCredentials)
        return _first_keys.setdefault(credentials, keys) if refreshes else keys

    def _finish(self, call: Callable[[], Any]) -> Any:
        """s3fs has a coroutine to wait for."""
        return call()

    def _read(self, result: Any, most: int) -> bytes:
        try:
            return body_of(chunks_of(result["Body"].read), result.get("ContentLength"), most)
        finally:
            result["Body"].close()


class _CachedBody(StreamingBody):  # type: ignore[misc]
    def set_socket_timeout(self, timeout: float) -> None:
        """It has no socket to wait for."""


def _never_retry(response: Any = None, caught_exception: Any = None, **_: Any) -> None:
    """botocore draws its pauses from `random`, which would change the sample that is running."""
    if not _is_ours.get():
        return
    if caught_exception:
        raise caught_exception
    # A wrong region gives a 301 or a 400, after which botocore finds the right one.
    status, code = response[0].status_code, response[1].get("Error", {}).get("Code", "")
    if status > 400 or "Timeout" in code or "Throttl" in code:
        raise ClientError(response[1], "a request")


def _parse_listing(response_dict: Any, customized_response_dict: Any, **_: Any) -> None:
    """botocore's own parser takes 0.1 ms an object, which is as long as a warm sample."""
    if not _is_ours.get() or response_dict["status_code"] != 200:
        return
    page: Any = ElementTree.fromstring(response_dict["body"])
    space, stamps = page.tag.removesuffix("ListBucketResult"), {}
    decode = unquote_plus if page.findtext(f"{space}EncodingType") == "url" else str
    for each in page.iterfind(f"{space}Contents"):
        key, etag, modified = (each.findtext(space + n) for n in ("Key", "ETag", "LastModified"))
        seconds = datetime.fromisoformat(f"{modified[:19]}+00:00").timestamp()
        stamps[decode(key)] = stamp_of_version(etag, int(seconds))
    following = page.findtext(f"{space}NextContinuationToken", "")
    customized_response_dict.update(Stamps=stamps, Following=following)
    response_dict["body"] = b"<ListBucketResult/>"


def get_object(
    downloads: Downloads, own: Any, *, Bucket: str, Key: str, **options: Any
) -> RemoteCall:
    client, location = _client_for(downloads, own, options), location_of(Bucket, Key)

    def call(downloads: Downloads) -> Any:
        if reply := downloads.find(client, location):
            result = json.loads(reply.details, object_hook=_with_times)
            result["ResponseMetadata"]["HTTPHeaders"] = dict(reply.headers)
            return {**result, "Body": _CachedBody(io.BytesIO(reply.body), len(reply.body))}
        result = own.get_object(Bucket=Bucket, Key=Key, **options)
        downloads.keep(client, location, _reply_of(result, b""), result["Body"])
        return result

    return RemoteCall(client, location, call)


def download_fileobj(
    downloads: Downloads, own: Any, Bucket: str, Key: str, Fileobj: Any
) -> RemoteCall:
    if type(Fileobj) is not io.BytesIO or Fileobj.getvalue():
        raise Unsupported("it downloads into something other than an empty BytesIO")
    client, location = _client_for(downloads, own, {}), location_of(Bucket, Key)

    def call(downloads: Downloads) -> None:
        if (body := download(downloads, client, location)) is None:
            own.download_fileobj(Bucket, Key, Fileobj)
        else:
            Fileobj.seek(0)
            Fileobj.write(body)

    return RemoteCall(client, location, call)


def location_of(bucket: Any, key: Any) -> str:
    if not (type(bucket) is type(key) is str and key and "/" not in bucket):
        raise Unsupported("its bucket or key is not a plain name")
    return f"{bucket}/{key}"


def _client_for(downloads: Downloads, own: Any, options: Any) -> RemoteClient:
    if not vars(own).keys().isdisjoint(("get_object", "download_fileobj", "_make_api_call")):
        raise Unsupported("its client is patched")
    return downloads.once((own, spelled(options)), partial(S3Client, own, options))


def _reply_of(result: Any, body: bytes) -> ServerReply:
    metadata = dict(result["ResponseMetadata"])
    headers = [*metadata.pop("HTTPHeaders").items()]
    fields = {**result, "ResponseMetadata": metadata, "Body": None}
    details = json.dumps(fields, default=lambda time: {"stoker time": time.isoformat()})
    return ServerReply(metadata["HTTPStatusCode"], headers, body, details)


def _with_times(fields: dict[str, Any]) -> Any:
    time = fields.get("stoker time")
    return datetime.fromisoformat(time).astimezone(tzutc()) if time else fields
