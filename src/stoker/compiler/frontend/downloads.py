"""Follows a download as far as its body. A trace makes no request, so that is a made-up photo."""

import io
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn

import numpy as np

from stoker.cache.scope import scope_now
from stoker.compiler.frontend.tracer import Function, Options, Tracer, Value
from stoker.compiler.graph import Node, example_of
from stoker.compiler.primitives import CONTENTS
from stoker.errors import Unsupported
from stoker.ops.op import Body, Op
from stoker.ops.table import choose

# A batch with any other status is made one sample at a time.
_OF_SUCCESS = {"status_code": 200}
# With one of these, the user's code is given something else than the object's bytes.
_LAYERS = ("compression", "encoding", "errors", "newline")


class Download:
    """What a call that downloads has given, until its body is taken."""

    def __init__(self, body: Node, kind: Body) -> None:
        self._body, self._kind, self._is_read = body, kind, False
        self._stream: Download | None = None

    def attribute(self, tracer: Tracer, name: str) -> Value:
        if self._kind is not Body.RESPONSE or name not in ("content", *_OF_SUCCESS):
            _refuse(tracer)
        return _OF_SUCCESS.get(name, self._body)

    def item(self, tracer: Tracer, key: Value) -> "Download":
        if self._kind is not Body.MAPPING or type(key) is not str or key != "Body":
            _refuse(tracer)
        self._stream = self._stream or Download(self._body, Body.STREAM)
        return self._stream

    def call(self, tracer: Tracer, name: str, args: Sequence[Value], options: Options) -> Value:
        if args or options:
            _refuse(tracer)
        if self._kind is Body.RESPONSE and name == "raise_for_status":
            return self if self._body.op.package == "httpx" else None
        return self.as_file(tracer) if name == "read" else _refuse(tracer)

    def as_file(self, tracer: Tracer) -> Node:
        """All of a stream's bytes, which can be taken once."""
        if self._kind is not Body.STREAM or self._is_read:
            _refuse(tracer)
        self._is_read = True
        return self._body

    def entered(self, tracer: Tracer) -> "Download":
        if self._kind not in (Body.STREAM, Body.OPENER):
            _refuse(tracer)
        return self if self._kind is Body.STREAM else Download(self._body, Body.STREAM)

    def close(self, tracer: Tracer) -> list[Node]:
        """The images that were opened from it, which may need it open."""
        self._is_read = True
        files = [node for node in tracer.nodes if node.op is CONTENTS and self._body in node.inputs]
        return [node for node in tracer.nodes if any(each in files for each in node.inputs)]


def download(
    tracer: Tracer, records: list[Op], function: Function, args: Sequence[Value], options: Options
) -> Value:
    lifted, named = list(map(tracer.lift, args)), {n: tracer.lift(v) for n, v in options.items()}
    examples, named_examples = (
        list(map(example_of, lifted)),
        {n: example_of(v) for n, v in named.items()},
    )
    op, reads = choose(records, examples, named_examples), scope_now().reads
    if not (op and op.fetch and op.body) or tracer.has_fetched or "PIL.Image" not in sys.modules:
        tracer.refuse_call(function)
    if not (reads and reads.cache):
        tracer.refuse("it downloads, and the cache is off")
    is_binary = [*lifted[1:], named.get("mode", "rb")][0] == "rb" and not named.keys() & _LAYERS
    if op.body is Body.OPENER and not is_binary:
        tracer.refuse_call(function)
    try:
        if op.fetch(reads.downloads, *examples, **named_examples).holds_connection:
            raise Unsupported("it streams its download")
    except Unsupported as reason:
        tracer.refuse(str(reason))
    body = tracer.download(op, function, lifted, named, _photo(tracer.download_size))
    return body if op.body is Body.BYTES else Download(body, op.body)


def _refuse(tracer: Tracer) -> NoReturn:
    tracer.refuse("it uses more of a download than its whole body")


@cache
def _photo(size: tuple[int, int]) -> Any:
    noise = (np.arange(size[0] * size[1] * 3) ** 2 % 251).astype(np.uint8).tobytes()
    sys.modules["PIL.Image"].frombytes("RGB", size, noise).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
