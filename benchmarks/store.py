"""Serves a folder over HTTP and as S3 on this machine, with a delay for each request.

It shares the cores with the loaders, so it does little: it checks no signature, and holds what it
has served in memory.
"""

import asyncio
import atexit
import os
import socket
import subprocess
import sys
import time
import urllib.request
from email.utils import formatdate
from functools import cache
from pathlib import Path
from xml.sax.saxutils import escape

from aiohttp import web

LATENCY_SECONDS = 0.03
PAGE = 1000


class Store:
    def __init__(self, folder):
        process = subprocess.Popen([sys.executable, __file__, folder], stdout=subprocess.PIPE)
        atexit.register(process.kill)
        self.url = f"http://127.0.0.1:{int(process.stdout.readline())}"
        os.environ.update(
            AWS_ENDPOINT_URL=self.url,
            AWS_ACCESS_KEY_ID="benchmark",
            AWS_SECRET_ACCESS_KEY="benchmark",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
        )

    def requests(self):
        with urllib.request.urlopen(f"{self.url}/requests") as response:
            return int(response.read())


def serve(root):
    answered = 0

    @cache
    def facts(path):
        found = os.stat(path)
        return f'"{found.st_mtime_ns:x}"', int(found.st_mtime), found.st_size

    @cache
    def content(path):
        return memoryview(Path(path).read_bytes())

    @cache
    def listing(bucket, prefix, delimiter, start):
        paths = (root / bucket).rglob("*")
        keys = sorted(str(each.relative_to(root / bucket)) for each in paths if each.is_file())
        keys = [key for key in keys if key.startswith(prefix)]
        keys = [key for key in keys if not (delimiter and delimiter in key[len(prefix) :])]
        rows = []
        for key in keys[start : start + PAGE]:
            etag, modified, size = facts(f"{root}/{bucket}/{key}")
            when = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(modified))
            fields = f"<LastModified>{when}</LastModified><ETag>{etag}</ETag><Size>{size}</Size>"
            rows.append(f"<Contents><Key>{escape(key)}</Key>{fields}</Contents>")
        if has_more := start + PAGE < len(keys):
            rows.append(f"<NextContinuationToken>{start + PAGE}</NextContinuationToken>")
        rows.append(f"<IsTruncated>{str(has_more).lower()}</IsTruncated>")
        return f"<ListBucketResult>{''.join(rows)}</ListBucketResult>"

    async def answer(request):
        nonlocal answered
        if request.path == "/requests":
            return web.Response(text=str(answered))
        answered += 1
        await asyncio.sleep(LATENCY_SECONDS)
        if "list-type" in (query := request.query):
            where = (request.path.strip("/"), query.get("prefix", ""), query.get("delimiter"))
            return web.Response(text=listing(*where, int(query.get("continuation-token", 0))))
        if not os.path.isfile(path := f"{root}{request.path}"):
            return web.Response(status=404)
        etag, modified, size = facts(path)
        headers = {"ETag": etag, "Last-Modified": formatdate(modified, usegmt=True)}
        if request.headers.get("If-None-Match") == etag:
            return web.Response(status=304, headers=headers)
        if "Range" not in request.headers:
            return web.Response(body=content(path), headers=headers)
        start, stop, _ = request.http_range.indices(size)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        return web.Response(status=206, body=content(path)[start:stop], headers=headers)

    async def main():
        await (runner := web.ServerRunner(web.Server(answer, access_log=None))).setup()
        await web.SockSite(runner, listening := socket.create_server(("127.0.0.1", 0))).start()
        print(listening.getsockname()[1], flush=True)
        await asyncio.Event().wait()

    asyncio.run(main())


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
