"""`@stoker.cached`."""

import functools
import pickle
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

import torch
from xxhash import xxh3_128_hexdigest

from stoker.cache.codec import Encoded, build, pack, parse_once, to_json, unpack
from stoker.cache.content import path_stamp
from stoker.cache.identity import Identity, identity_of
from stoker.cache.keys import Computation
from stoker.cache.scope import scope_now, shared
from stoker.compiler.recorded.side_files import Findings, per_thread
from stoker.errors import Unsupported
from stoker.memory.pages import bytes_at
from stoker.notices import warn
from stoker.ops.libraries.pillow import OPEN
from stoker.ops.table import library_state
from stoker.order.generators import state_of
from stoker.state.compare import difference
from stoker.state.draws import OPENCV_DRAWS

P = ParamSpec("P")
T = TypeVar("T")

# These make a new generator, so comparing the known ones would not show their draws.
_FRESH_RANDOMNESS = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "uuid4"}
_READERS = {
    *("open", "load", "read", "imread", "dcmread", "read_file", "read_image", "decode_image"),
    *("loadtxt", "genfromtxt", "loadmat", "fromfile", "read_text", "read_bytes", "read_csv"),
    *("read_parquet", "File", "VideoCapture", "ReadImage", "listdir", "glob"),
}
# Any other library might draw from a generator of its own.
_WITHOUT_OWN_DRAWS = {"numpy", "torch", "torchvision", "PIL", "cv2", "pydicom", "pandas", "scipy"}
_TRIES = 3
# An entry's `meta` is `[the files that were read, a digest of their stamps, the result's node]`.
_FORMAT = "cached call 2"

# How often each function has been run twice to see if it is random.
_repeated: Counter[bytes] = Counter()


def cached(function: Callable[P, T]) -> Callable[P, T]:
    """Keep a function's results in the cache that all workers and epochs share.

    The function must not be random, and must do nothing but compute its result.

    It may return arrays, tensors, PIL images, numbers and strings, alone or in tuples, lists and
    dicts. Each call gets a copy of its own. A result is used again only while the function's code,
    the globals and attributes that it reads, its arguments, and the files that it reads or is
    given are unchanged.
    """
    if not callable(function) or isinstance(function, (type, staticmethod, classmethod)):
        raise TypeError(
            f"stoker.cached goes directly on a function, with no arguments, but got {function!r}"
        )
    # Opened now, so that the workers of torch's own loader inherit it too.
    shared.open()

    @functools.wraps(function)
    def through_cache(*arguments: P.args, **options: P.kwargs) -> T:
        return call_cached(function, arguments, options)  # type: ignore[no-any-return]

    return through_cache


def call_cached(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    cache_client, memo, _ = scope_now()
    if cache_client is None:
        return _as_if_cached(function(*arguments, **options))
    name = getattr(function, "__qualname__", type(function).__name__)
    try:
        identity = identity_of(function, memo)
        call = identity.call(arguments, options)
    except Unsupported as reason:
        raise TypeError(
            f"stoker.cached cannot tell one call of {name} from another: {reason}. Give it "
            "paths, numbers, strings or arrays, and open anything else inside it."
        ) from None
    stamps = identity.stamps
    if None in stamps:
        return _as_if_cached(_pure_result(function, arguments, options, identity, name)[0])
    readers = [OPEN] if "PIL.Image" in identity.libraries else []
    stamp = ascii((stamps, library_state(readers))).encode()
    key = Computation.of(f"{name}()", _FORMAT, identity.code).key(b"", stamp, part=call)
    assert key
    if entry := cache_client.find(key):
        paths, digest, node = parse_once(entry.meta)
        if digest == _digest_of(paths, (identity.files.get(p) or _stamp(p) for p in paths)):
            cache_client.count(1, 0)
            per_thread.runtime.note(paths)
            return build(node, bytes_at(entry.address, entry.size))
    result, found = _pure_result(function, arguments, options, identity, name)
    # It seems to find a file by itself, in code that could not be watched.
    own_name = getattr(function, "__name__", "")
    if found.has_gaps and not (stamps or found.stamps) and identity.names & _READERS - {own_name}:
        key = key._replace(durable=False)
        warn(
            f"{name} seems to read a file, but its source cannot be read and none of its arguments "
            "is a path, so stoker.cached cannot notice if the file changes. Pass the path as an "
            "argument."
        )
    try:
        encoded = Encoded(result, closes_gaps=True)
    except Unsupported as reason:
        raise TypeError(
            f"stoker.cached cannot keep what {name} returned: {reason}. Return arrays, "
            "tensors, PIL images, numbers or strings, alone or in tuples, lists and dicts."
        ) from None
    # A decoder gives None for a file that it could not read, which may be a passing fault.
    if result is not None and None not in found.stamps.values() and not found.draws:
        digest = _digest_of(list(found.stamps), found.stamps.values())
        cache_client.keep_encoded(key, to_json([list(found.stamps), digest, encoded.root]), encoded)
    cache_client.count(0, 1)
    return _copy_of(result)


def _stamp(path: str) -> bytes | None:
    with suppress(Unsupported):
        return path_stamp(path)
    return None


def _digest_of(paths: list[str], stamps: Iterable[bytes | None]) -> str:
    return xxh3_128_hexdigest(ascii((paths, list(stamps))).encode())


def _copy_of(result: object) -> Any:
    """The same kind of copy as a hit gives. It is dense, as `result` may be a view of huge data."""
    return unpack(pack(result, closes_gaps=True))


def _as_if_cached(result: object) -> Any:
    with suppress(Unsupported):
        return _copy_of(result)
    return result


def _pure_result(
    function: Any, arguments: Any, options: Any, identity: Identity, name: str
) -> tuple[Any, Findings]:
    """Call the function, and raise if it drew random numbers."""

    def states() -> bytes:
        found = map(state_of, identity.generators)
        return pickle.dumps(
            [each.numpy() if isinstance(each, torch.Tensor) else each for each in found]
        )

    before = states()
    result, found = per_thread.runtime.watch(function, arguments, options)
    random = states() != before
    packages = {name.partition(".")[0] for name in identity.libraries}
    unseen = packages - _WITHOUT_OWN_DRAWS - sys.stdlib_module_names - {"stoker"}
    # OpenCV's generator cannot be read either.
    hidden = _FRESH_RANDOMNESS | (OPENCV_DRAWS if "cv2" in packages else set())
    if found.may_draw or identity.names & hidden or (unseen and _repeated[identity.code] < _TRIES):
        _repeated[identity.code] += 1
        random = random or difference(function(*arguments, **options), result) is not None
    elif random and threading.current_thread() is not threading.main_thread():
        # The training loop may have drawn meanwhile, so here only another result is proof.
        random = difference(function(*arguments, **options), result) is not None
    if random:
        raise RuntimeError(
            f"{name} draws random numbers, so stoker.cached would give every epoch the same ones. "
            "Move the random part out of it, and cache only the reading and decoding."
        )
    return result, found
