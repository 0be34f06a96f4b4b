"""The key of a call: a digest of its name, its arguments and the files that it reads."""

import marshal
import os
from typing import Any

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from stoker.cache.content import Content, path_stamp
from stoker.cache.scope import scope_now
from stoker.compiler.recorded.lazy.nodes import Handle
from stoker.compiler.recorded.lazy.opened import FILES, open_file
from stoker.compiler.recorded.lazy.sites import CallSite
from stoker.errors import Unsupported
from stoker.ops.op import Effect, Op
from stoker.state.kinds import ATOMS

_MOST_KEYED_BYTES = 64 << 20


def key_of_call(
    name: str, site: CallSite, args: list[Any], options: dict[str, Any], root: Op | None
) -> tuple[str, list[Any]]:
    """The key, and the stamps of the files. `root` is the record of a call with no lazy argument.

    The site is shown all that is not the sample's data, to learn whether that is random.
    """
    given = [*args, *options.values()]
    lazy = [each for each in given if isinstance(each, Handle)]
    source = b""
    stamps: list[Any] = []
    if root and args and type(args[0]) in FILES:
        source, _, stamps = open_file(given.pop(0))
        if args[0].tell():
            raise Unsupported("the file is not at its start")
    elif root and root.effect is Effect.READ:
        stamps = _stamps(root, args, options)
        source = ascii([(os.path.abspath(path), stamp) for path, stamp in stamps]).encode()
        if stamps and args and args[0] is stamps[0][0]:
            source += ascii(given.pop(0)).encode()
    elif root and root.decodes:
        source = _digest(given[:2])
        del given[:2]
    layout = [isinstance(each, Handle) for each in given]
    real = [each for each, is_lazy in zip(given, layout, strict=True) if not is_lazy]
    others = _digest([*options, *layout, *real])
    site.observe(lazy[0].node.note.form if lazy else None, others)
    keys = "".join([name, *(each.node.note.key for each in lazy)])
    return xxh3_128_hexdigest(keys.encode() + source + others), stamps


def _digest(values: list[Any]) -> bytes:
    parts = [part for each in values for part in (each if type(each) is tuple else (each,))]
    if ATOMS.issuperset(map(type, parts)):
        return xxh3_128_digest(marshal.dumps(values, 2))
    return Content(scope_now().memo, most=_MOST_KEYED_BYTES).of(values)


def _stamps(op: Op, args: list[Any], options: dict[str, Any]) -> list[tuple[Any, bytes]]:
    if not (op.files or args):
        raise Unsupported("its file is given by a keyword")
    is_path = op.files is None and isinstance(args[0], (str, bytes, os.PathLike))
    paths = list(op.files(*args, **options)) if op.files else args[:1] * is_path
    stamps = [(path, path_stamp(path)) for path in paths]
    if (stamps and stamps[0][1] == b"missing") or (args and isinstance(args[0], int)):
        raise Unsupported("it is not a local file")
    return stamps
