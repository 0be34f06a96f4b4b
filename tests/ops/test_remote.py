"""Each call that downloads gives from the cache what it gives by itself. Its examples test that."""

import io
import urllib.request
import weakref

import fsspec
import httpx
import pytest
import requests
from recording import dataset_of, loader_for, plain_epoch
from support import assert_same, epoch

from stoker.ops.op import TABLE, Form
from stoker.ops.remote.streams import copy_as_read

EXAMPLES = [(op, text) for ops in TABLE.values() for op in ops if op.fetch for text in op.examples]
# All of a result that a sample may use, but for what differs from one request to the next.
SEEN = """
import fsspec, httpx, requests, urllib.request
def lasting(headers):
    return sorted(e for e in headers.items() if not re.search("date|id|rate", e[0], re.I))
def seen(result, buffer):
    if isinstance(result, (requests.Response, httpx.Response)):
        body = result.content
        reason = getattr(result, "reason", None) or result.reason_phrase
        facts = result.status_code, reason, str(result.url), str(result.request.url), result.history
        return type(result), body, result.text, result.encoding, lasting(result.headers), facts
    if isinstance(result, dict):
        headers = lasting(result.pop("ResponseMetadata")["HTTPHeaders"])
        return result.pop("Body").read(), headers, str(result.pop("LastModified")), result
    if isinstance(result, (bytes, type(None))):
        return result, buffer.getvalue(), buffer.tell()
    with result as file:
        if hasattr(file, "getcode"):
            facts = file.status, file.reason, file.url, file.version, lasting(file.headers)
            return type(file), file.read(2), file.read(), file.read(), facts
        return file.read(3), file.seek(1), file.read(), file.tell(), file.size, file.mode
"""


@pytest.mark.parametrize(("op", "example"), EXAMPLES, ids=[f"{o}({e})" for o, e in EXAMPLES])
def test_a_call_gives_the_same_from_the_cache(op, example, server, request):
    content, names = "café".encode(), {}
    server.headers["Content-Type"] = "text/plain; charset=utf-8"
    names["url"] = server.put("a b/é.txt", content).replace("a b/é", "a%20b/%C3%A9")
    if "s3" in example:
        bucket = request.getfixturevalue("bucket")
        server, options = bucket.server, {"endpoint_url": bucket.server.url}
        names |= {"s3_url": bucket.put("a b/é+.txt", content, Metadata={"label": "7"})}
        names |= {"s3": bucket.client(), "bucket": bucket.name, "key": "a b/é+.txt"}
        names |= {"s3_fs": fsspec.filesystem("s3", **options), "s3_options": options}
    names |= {"session": requests.Session(), "http_fs": fsspec.filesystem("http")}
    names |= {"httpx_client": httpx.Client()} if "httpx_client" in example else {}
    owner, _, rest = example.partition(", ")
    call = f"{owner}.{op.name}({rest})" if op.form is Form.METHOD else f"{op.target}({example})"
    dataset = dataset_of(f"buffer = io.BytesIO()\nreturn repr(seen({call}, buffer))", SEEN, size=1)
    dataset.namespace.update(names)
    loader, expected = loader_for(dataset), plain_epoch(dataset)
    assert_same(epoch(loader), expected)
    server.take()
    assert_same(epoch(loader), expected)
    checks = [(each.method, each.status) for each in server.take()]
    assert checks == [("HEAD", 200) if "s3" in example else ("GET", 304)]


def hook(response, **_):
    response.headers["X-Hook"] = "yes"


class Token(requests.auth.AuthBase):
    def __call__(self, request):
        return request


class Adapter(requests.adapters.HTTPAdapter):
    pass


def session_with(**attributes):
    vars(session := requests.Session()).update(attributes)
    return session


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: session_with(hooks={"response": [hook]}), "hooks"),
        (lambda: session_with(auth=Token()), "Token"),
        (lambda: session_with(adapters={"http://": Adapter()}), "adapter"),
        (lambda: httpx.Client(event_hooks={"response": [hook]}), "hooks"),
        (lambda: httpx.Client(auth=lambda request: request), "auth"),
    ],
)
def test_a_client_with_code_of_the_users_makes_every_request(server, make, why):
    dataset = dataset_of("return self.client.get(self.url).content", size=1, client=make())
    dataset.url, loader = server.put("a", b"1"), loader_for(dataset)
    assert [list(loader), list(loader)] == [[[b"1"]]] * 2
    assert server.statuses() == [200, 200]
    assert why in str(loader.explain())


def test_a_handler_of_a_boto3_client_sees_every_request(bucket):
    bucket.put("a", b"1")
    client, sent = bucket.client(), []
    client.meta.events.register("before-send.s3", lambda **_: sent.append(1))
    body = 'return self.client.get_object(Bucket=self.name, Key="a")["Body"].read()'
    loader = loader_for(dataset_of(body, size=1, client=client, name=bucket.name))
    assert [list(loader), list(loader)] == [[[b"1"]]] * 2
    assert len(sent) == 2 and bucket.requests() == (0, ["GET", "GET"])


def test_a_handler_of_urllibs_sees_every_request(server, monkeypatch):
    class Counting(urllib.request.BaseHandler):
        count = 0

        def http_request(self, request):
            self.count += 1
            return request

    monkeypatch.setattr(
        urllib.request, "_opener", urllib.request.build_opener(handler := Counting())
    )
    dataset = dataset_of("return urlopen(self.url).read()", "from urllib.request import urlopen", 1)
    dataset.url, loader = server.put("a", b"1"), loader_for(dataset)
    assert [list(loader), list(loader)] == [[[b"1"]]] * 2
    assert handler.count == 2 and server.statuses() == [200, 200]


def test_a_patched_library_makes_every_request(server, monkeypatch):
    def send(self, request, **options):
        response = stock(self, request, **options)
        response.raw = io.BytesIO(b"%d" % len(server.log))
        return response

    stock = requests.adapters.HTTPAdapter.send
    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send)
    dataset = dataset_of("return requests.get(self.url).content", "import requests", 1)
    dataset.url, loader = server.put("a", b"0"), loader_for(dataset)
    assert [list(loader), list(loader)] == [[[b"1"]], [[b"2"]]]


@pytest.mark.parametrize(
    "call", ["urlopen(self.url).read(2)", "requests.get(self.url, stream=True).raw.read(2)"]
)
def test_a_body_that_is_read_in_part_is_not_kept(server, call):
    above = "import requests\nfrom urllib.request import urlopen"
    loader = loader_for(dataset_of(f"return {call}", above, 1, url=server.put("a", b"12345")))
    assert [list(loader), list(loader)] == [[[b"12"]]] * 2
    assert server.statuses() == [200, 200]


def test_a_stream_that_is_read_in_part_is_freed_at_once(server):
    stream = urllib.request.urlopen(server.put("a", b"12345"))
    copy_as_read(stream, 5, pytest.fail)
    assert stream.read(2) == b"12"
    reference, stream = weakref.ref(stream), None
    assert reference() is None


def test_a_large_file_that_fsspec_opens_is_still_read_by_ranges(server):
    body = "with fsspec.open(self.url, block_size=64) as file:\n    return file.read(2)"
    url = server.put("a", b"12" * (3 << 20))
    loader = loader_for(dataset_of(body, "import fsspec", 3, url=url))
    assert list(loader) == [[b"12"] * 3]
    assert server.statuses().count(206) == 3 and loader.stats().cache_bytes < 1 << 20
