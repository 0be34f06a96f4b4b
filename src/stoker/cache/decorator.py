"""`@stoker.cached`."""

import functools
import pickle
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

import torch

from stoker.cache.cache import find_or_compute
from stoker.cache.codec import pack, unpack
from stoker.cache.identity import Identity, identity_of
from stoker.cache.keys import Computation
from stoker.cache.scope import scope_now, shared
from stoker.errors import Unsupported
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

# How often each function has been run twice to see if it is random.
_repeated: Counter[bytes] = Counter()


def cached(function: Callable[P, T]) -> Callable[P, T]:
    """Keep a pure function's results in the cache that all workers and epochs share.

    It may return arrays, tensors, PIL images, numbers and strings, alone or in tuples, lists and
    dicts. Each call gets a copy of its own. A result is used again only while the function's code,
    the globals and attributes that it reads, its arguments, and any file or folder that an
    argument names are unchanged.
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
    cache_client, memo = scope_now()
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
        return _as_if_cached(_pure_result(function, arguments, options, identity, name))
    # It seems to find a file by itself, so a change to that file would go unseen.
    is_blind = not stamps and identity.names & _READERS - {getattr(function, "__name__", "")}
    readers = [OPEN] if "PIL.Image" in identity.libraries else []
    stamp = ascii((stamps, library_state(readers))).encode()
    key = Computation.of(f"{name}()", identity.code).key(b"", stamp, part=call)
    if key and is_blind:
        key = key._replace(durable=False)

    def compute() -> Any:
        result = _pure_result(function, arguments, options, identity, name)
        if is_blind:
            warnings.warn(
                f"{name} seems to read a file, but none of its arguments is a path, so "
                "stoker.cached cannot notice if the file changes. Pass the path as an argument.",
                RuntimeWarning,
                stacklevel=5,
            )
        try:
            return _copy_of(result)
        except Unsupported as reason:
            raise TypeError(
                f"stoker.cached cannot keep what {name} returned: {reason}. Return arrays, "
                "tensors, PIL images, numbers or strings, alone or in tuples, lists and dicts."
            ) from None

    result, hit = find_or_compute(cache_client, key, compute)
    cache_client.count(hit, not hit)
    return result


def _copy_of(result: object) -> Any:
    """The same kind of copy as a hit gives. It is dense, as `result` may be a view of huge data."""
    return unpack(pack(result, closes_gaps=True))


def _as_if_cached(result: object) -> Any:
    with suppress(Unsupported):
        return _copy_of(result)
    return result


def _pure_result(function: Any, arguments: Any, options: Any, identity: Identity, name: str) -> Any:
    """Call the function, and raise if it drew random numbers."""

    def states() -> bytes:
        found = map(state_of, identity.generators)
        return pickle.dumps(
            [each.numpy() if isinstance(each, torch.Tensor) else each for each in found]
        )

    before = states()
    result = function(*arguments, **options)
    random = states() != before
    packages = {name.partition(".")[0] for name in identity.libraries}
    unseen = packages - _WITHOUT_OWN_DRAWS - sys.stdlib_module_names - {"stoker"}
    # OpenCV's generator cannot be read either.
    hidden = _FRESH_RANDOMNESS | (OPENCV_DRAWS if "cv2" in packages else set())
    if identity.names & hidden or (unseen and _repeated[identity.code] < _TRIES):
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
    return result
