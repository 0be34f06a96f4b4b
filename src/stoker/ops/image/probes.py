"""Finds out how the installed libraries round, by trying each kernel against them once.

That depends on their versions, and on whether their compiler fused multiplications with additions,
as those for ARM do. Each probe has inputs on which all of its kernel's variants differ.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from hashlib import shake_128
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.errors import Unsupported
from stoker.kernels import layout
from stoker.kernels.native import photo_kernels
from stoker.kernels.wrappers import address_of, render_images

if TYPE_CHECKING:
    from stoker.ops.image.program import ImageProgram

# Pillow resizes one axis at a time. Each of its versions has one of these rules for whether y comes
# first, given the old and the new height and width.
_PassOrder = Callable[[int, int, int, int], bool]
_ORDERS: tuple[_PassOrder, ...] = (
    lambda h, w, new_h, new_w: h > new_h and h - new_h > 2 * (w - new_w),
    lambda h, w, new_h, new_w: h > new_h and h > 100 * w,
    lambda h, w, new_h, new_w: False,
)
# Shapes on both sides of each rule's edges.
_SHAPES = (
    *((40, 30, new_h, new_w) for new_h, new_w in ((29, 25), (30, 25), (39, 33), (44, 37), (9, 9))),
    *((h, 4, new_h, 3) for h, new_h in ((401, 300), (400, 300), (401, 440))),
)

# An image, the program's method and its arguments, and the bytes that the library gives.
Trial = tuple[Any, str, tuple[Any, ...], bytes]


def _noise(height: int, width: int, mode: str = "RGB") -> Any:
    from PIL import Image

    return Image.frombytes(mode, (width, height), shake_128().digest(4 * height * width))


def _blend(_: int) -> Iterator[Trial]:
    from PIL import ImageEnhance

    # Pillow has one loop for factors up to 1, and one for the others.
    for image, factor in ((_noise(32, 48), 0.6), (_noise(32, 48), 1.1)):
        want = ImageEnhance.Color(image).enhance(factor)
        yield image, "blend", (layout.SATURATION, factor), want.tobytes()


def _sharpen(_: int) -> Iterator[Trial]:
    from PIL import ImageEnhance

    for image, factor in ((_noise(32, 48), 0.6), (_noise(32, 48), 1.1)):
        yield image, "sharpen", (factor,), ImageEnhance.Sharpness(image).enhance(factor).tobytes()


def _hue(_: int) -> Iterator[Trial]:
    from PIL import Image

    image = _noise(96, 96)
    hue, *others = image.convert("HSV").split()
    hue = Image.frombytes("L", hue.size, (np.asarray(hue) + np.uint8(77)).tobytes())
    yield image, "turn_hue", (77,), Image.merge("HSV", (hue, *others)).convert("RGB").tobytes()


def _convolve(channels: int) -> Iterator[Trial]:
    from PIL import ImageFilter

    # Sixths and tenths often add up to a half, where the last bit decides.
    image, weights = _noise(32, 48, "L" if channels == 1 else "RGB"), (1, 3, -1, 5, -7, 3, 1, 2, 3)
    for scale in (6, 10):
        want = image.filter(ImageFilter.Kernel((3, 3), weights, scale, 1))
        yield image, "convolve", (weights, scale, 1), want.tobytes()


def _blur(passes: int, is_even: bool = True) -> Iterator[Trial]:
    from PIL import ImageFilter

    image, method = _noise(32, 48), "box_blur" if passes == 1 else "gaussian_blur"
    kind = ImageFilter.BoxBlur if passes == 1 else ImageFilter.GaussianBlur
    # Few radii round differently when fused, and fewer still change a pixel of this image.
    for radius in (0.7, 2.577):
        radii = (radius, radius if is_even else 0.3)
        yield image, method, radii, image.filter(kind(radius if is_even else radii)).tobytes()


def _resize(kind: int) -> Iterator[Trial]:
    image = _noise(5, 40)
    for width in (17, 61):
        yield image, "resize", (5, width, kind), image.resize((width, 5), kind).tobytes()
    # Only the box filter has an edge, at which a last bit shows.
    box, width = (3, 0, 36, 5), 20
    want = image.resize((width, 5), layout.BOX, box)
    yield image, "resize", (5, width, layout.BOX, box), want.tobytes()


def _resize_as_torch(kind: int) -> Iterator[Trial]:
    """torch keeps so few bits of a weight that it makes no difference what is fused."""
    import torch
    from torchvision.transforms.v2.functional import resize

    for old, new in (((20, 30), (9, 41)), ((40, 9), (47, 7))):
        for image in (_noise(*old), _noise(*old, "L")):
            tensor = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
            want = resize(tensor, list(new), kind, antialias=True).permute(1, 2, 0)
            yield image, "resize_as_torch", (*new, kind), want.numpy().tobytes()


def _warps(kind: int, modes: tuple[str, ...], *transforms: tuple[float, ...]) -> Iterator[Trial]:
    for mode in modes:
        image = _noise(24, 32, mode)
        fill = bytes(len(image.tobytes()) // (24 * 32))
        for numbers in transforms:
            want = image.transform((40, 30), 0 if len(numbers) == 6 else 2, numbers, kind)
            yield image, "warp", (30, 40, numbers, kind, fill, mode == "I;16"), want.tobytes()


def _warp(kind: int) -> Iterator[Trial]:
    # Tenths and thirds put many places, and many values, on the edge between two whole numbers.
    tenths, thirds = (0.7, 0.1, 0.1, -0.1, 0.9, 0.6), (2 / 3, 0, 1 / 6, 0, 1, 0)
    perspectives = ((*tenths, 0, 0), (*tenths, 0.01, -0.01))
    if kind == layout.NEAREST:
        yield from _warps(kind, ("I;16",), tenths)
        yield from _warps(kind, ("L", "RGB"), *perspectives)
    else:
        yield from _warps(kind, ("L", "RGB"), tenths, thirds, *perspectives)


def _quick_warp(_: int) -> Iterator[Trial]:
    transforms = ((0.7, 0.1, 0.1, -0.1, 0.9, 0.6), (0.7, 0, -0.25, 0, 0.9, 0.05))
    return _warps(layout.NEAREST, ("L", "RGB"), *transforms)


# Each kernel's probe, and the variants that it has.
PROBES: dict[str, tuple[Callable[[int], Iterator[Trial]], tuple[int, ...]]] = {
    "blend": (_blend, (0, 1)),
    "sharpen": (_sharpen, (0, 1)),
    "hue": (_hue, (0,)),
    "convolve": (_convolve, (0, layout.FUSED_FIRST, layout.FUSED_SECOND)),
    "blur": (_blur, (0, 1)),
    "uneven blur": (lambda passes: _blur(passes, is_even=False), (0, 1)),
    "resize": (_resize, (0, layout.FUSED_WEIGHTS)),
    "resize_as_torch": (_resize_as_torch, (0,)),
    "warp": (_warp, tuple(range((layout.FUSED_PLACES | layout.FUSED_VALUES) + 1))),
    "quick warp": (_quick_warp, (0,)),
}


class Variants(dict[tuple[str, int], int]):
    """By a probe's name and argument. Looking one up raises `Unsupported` if none matches."""

    def __init__(self, program: "type[ImageProgram]") -> None:
        self._program = program
        self._unmatched: set[tuple[str, int]] = set()

    def __missing__(self, key: tuple[str, int]) -> int:
        # Until the kernels are loaded, programs only work out sizes, and are never run.
        if not photo_kernels.loaded:
            return 0
        if key not in self._unmatched:
            probe, variants = PROBES[key[0]]
            try:
                trials = list(probe(key[1]))
            except Exception:  # such as an older Pillow's, which lacks the filter
                trials, variants = [], ()
            for variant in variants:
                if all(self.result(trial, variant) == trial[3] for trial in trials):
                    return self.setdefault(key, variant)
            self._unmatched.add(key)
        raise Unsupported(f"the library's {key[0]} is not one that Stoker knows")

    def result(self, trial: Trial, variant: int) -> bytes | None:
        image, method, arguments, _ = trial
        pixels, (width, height) = image.tobytes(), image.size
        program = self._program(height, width, len(pixels) // (height * width))
        program.variants = defaultdict(lambda: variant)
        program.read(address_of(pixels), program.dense_strides(planar=False))
        getattr(program, method)(*arguments)
        out = bytearray(program.nbytes)
        failed = render_images([program.store(address_of(out)).fields], None)[0]
        return None if failed else bytes(out)


@cache
def pass_order() -> _PassOrder | None:
    """This Pillow's rule, or None. It rounds after each pass, so the order shows in the result."""
    from PIL import Image

    noise, seen = np.random.default_rng(0), []
    for height, width, new_height, new_width in _SHAPES:
        image = Image.fromarray(noise.integers(0, 256, (height, width), np.uint8))
        size, kind = (new_width, new_height), Image.Resampling.BILINEAR
        steps = [image.resize((new_width, height), kind), image.resize((width, new_height), kind)]
        matches = [each.resize(size, kind) == image.resize(size, kind) for each in steps]
        seen.append(matches[1] if matches[0] != matches[1] else None)
    return next((o for o in _ORDERS if [o(*probe) for probe in _SHAPES] == seen), None)
