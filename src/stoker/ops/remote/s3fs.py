"""s3fs, whose client is botocore's with coroutines."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fsspec.asyn import sync

from stoker.errors import Unsupported
from stoker.ops.remote.client import Downloads, RemoteClient, spelled
from stoker.ops.remote.replies import TooLarge
from stoker.ops.remote.s3 import S3Client, location_of


class S3fsClient(S3Client):
    step = "download by fsspec"

    def __init__(self, fs: Any, bucket: str) -> None:
        self._fs = fs
        sync(fs.loop, fs.set_session)
        super().__init__(sync(fs.loop, fs.get_s3, bucket), fs.req_kw)

    def _finish(self, call: Callable[[], Any]) -> Any:
        return sync(self._fs.loop, call)

    def _read(self, result: Any, most: int) -> bytes:
        async def read() -> Any:
            try:
                if result["ContentLength"] > most:
                    raise TooLarge
                return await result["Body"].read()
            finally:
                result["Body"].close()

        return self._finish(read)  # type: ignore[no-any-return]


def locate(downloads: Downloads, fs: Any, path: str) -> tuple[RemoteClient, str]:
    # Its own `split_path` takes a third as long as a warm sample.
    bucket, _, key = path.removeprefix("s3://").partition("/")
    if not bucket or ":" in bucket or "?" in key or key.endswith("/"):
        raise Unsupported("its path is not a plain bucket and key")
    if fs.version_aware or fs.s3_additional_kwargs:
        raise Unsupported("its file system asks for versions, or has further arguments")
    client = downloads.once((id(fs), bucket, spelled(fs.req_kw)), partial(S3fsClient, fs, bucket))
    return client, location_of(bucket, key)
