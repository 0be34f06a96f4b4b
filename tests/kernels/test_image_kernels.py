"""Each image kernel gives its library's bits, in every layout and with crops on both sides."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.errors import Unsupported
from stoker.ops.image.program import ImageProgram, render

SIDES = st.integers(1, 8) | st.integers(1, 100)
SEEDS = st.integers(0, 1 << 30)
LAYOUTS = ("packed", "padded", "planar")


@dataclass
class Case:
    """A program, and the pixels (y, x, channel) that it should give."""

    program: ImageProgram
    pixels: np.ndarray

    def check(self, planar=False):
        height, width, channels = self.pixels.shape
        program = self.program.copy()
        assert (program.height, program.width, program.channels) == (height, width, channels)
        out = np.full(self.pixels.size + 64, 0xA5, np.uint8)
        assert not any(render([program.store(out.ctypes.data, planar)]))
        want = self.pixels.transpose(2, 0, 1) if planar else self.pixels
        np.testing.assert_array_equal(out[:-64].reshape(want.shape), want)
        assert (out[-64:] == 0xA5).all()

    def move(self, noise, count=3):
        """Some crops, mirrors and turns."""
        for move in noise.integers(0, 8, noise.integers(count + 1)).tolist():
            axis = move % 2
            if move < 4:
                length = self.pixels.shape[axis]
                size = int(noise.integers(1, length + 1, 2).max())
                start = int(noise.integers(length - size + 1))
                self.program.crop(axis, size, start)
                self.pixels = self.pixels.take(range(start, start + size), axis)
            elif move < 6:
                self.program.mirror(axis)
                self.pixels = np.flip(self.pixels, axis)
            elif move == 6:
                self.program.turn()
                self.pixels = self.pixels.swapaxes(0, 1)
            else:
                self.program.reverse_channels()
                self.pixels = self.pixels[..., ::-1]
        return self


def case_of(pixels, layout="packed"):
    height, width, channels = pixels.shape
    if layout == "planar":
        memory = pixels.transpose(2, 0, 1).copy().transpose(1, 2, 0)
    else:
        memory = np.zeros((height, width, 4 if layout == "padded" else channels), np.uint8)
        memory[..., :channels] = pixels
    stride_y, stride_x, stride_c = memory.strides
    program = ImageProgram(height, width, channels, memory)
    return Case(program.read(memory.ctypes.data, (stride_c, stride_y, stride_x)), pixels)


def generated(seed, channels=(1, 3), longest=100):
    """A case of any size and layout, and the generator for the rest of the test's choices."""
    noise = np.random.default_rng(seed)
    shape = [int(noise.integers(1, noise.choice([5, longest, longest]) + 1)) for _ in range(2)]
    pixels = noise.integers(0, 256, (*shape, noise.choice(channels)), np.uint8)
    if noise.random() < 0.3:
        # Flat areas and extremes put results on the edge between two bytes.
        pixels = noise.choice(
            np.uint8([0, 255, noise.integers(256)]), pixels.shape, p=[0.1, 0.2, 0.7]
        )
    case = case_of(pixels, noise.choice(LAYOUTS)).move(noise)
    if noise.random() < 0.3:
        case.program.look_up(bytes(range(256)) * pixels.shape[2])
        case.move(noise)
    return case, noise


def for_seeds(test):
    """Hypothesis costs more for an example than a kernel does, so each is several cases."""

    @given(SEEDS)
    def run(seed):
        for number in range(8):
            test(8 * seed + number)

    run.__name__ = test.__name__
    return run


ANY = (1, 2, 3, 3, 4)


@for_seeds
def test_moves_and_stores(seed):
    case, noise = generated(seed, ANY)
    case.move(noise, 6).check(planar=seed % 2)


@for_seeds
def test_look_up(seed):
    case, noise = generated(seed)
    channels = case.program.channels
    table = noise.integers(0, 256, (channels, 256), np.uint8)
    case.program = case.program.look_up(table.tobytes()).copy()
    case.pixels = table[range(channels), case.pixels]
    case.move(noise).check()


@for_seeds
def test_histogram(seed):
    case, noise = generated(seed)
    counts = np.full((case.program.channels, 256), -1)
    want = [np.bincount(plane.ravel(), minlength=256) for plane in case.pixels.T]
    case.program.histogram(counts.ctypes.data)
    case.move(noise).check()
    np.testing.assert_array_equal(counts, want)


@for_seeds
def test_border(seed):
    case, noise = generated(seed, ANY)
    left, top, right, bottom = sides = noise.choice([0, 1, 3, 40], 4).tolist()
    height, width, channels = case.pixels.shape
    fill = noise.integers(0, 256, channels, np.uint8)
    case.program.border(sides, fill.tobytes())
    larger = np.tile(fill, (top + height + bottom, left + width + right, 1))
    larger[top : top + height, left : left + width] = case.pixels
    Case(case.program, larger).move(noise).check()


@for_seeds
def test_paste(seed):
    case, noise = generated(seed)
    before = case.program.keeps.copy()
    (top, bottom), (left, right) = (
        sorted(noise.integers(0, side + 1, 2).tolist()) for side in case.pixels.shape[:2]
    )
    shape = (bottom - top, right - left, case.program.channels)
    patch = noise.integers(0, 256, shape if seed % 2 else shape[2], np.uint8)
    patch = np.broadcast_to(patch, shape)
    case.program.paste(patch.ctypes.data, np.roll(patch.strides, 1).tolist(), top, left, *shape[:2])
    case.pixels = case.pixels.copy()
    case.pixels[top:bottom, left:right] = patch
    case.move(noise).check()
    np.testing.assert_array_equal(case.program.keeps, before)


@for_seeds
def test_write(seed):
    case, noise = generated(seed, longest=150)
    (height, width, channels), size = case.pixels.shape, int(noise.choice([1, 2, 4, 4, 8]))
    table = np.frombuffer(noise.bytes(channels * 256 * size), f"u{size}").reshape(channels, 256)
    order = [(0, 1, 2), (1, 2, 0), (2, 1, 0)][seed % 3]
    # The last row of each axis but the innermost is a margin, which must stay as it is.
    shape = np.array([channels, height, width])
    memory = np.zeros(shape[list(order)] + (1, seed % 2, 0), table.dtype)
    want, part = memory.copy(), tuple(map(slice, shape))
    want.transpose(np.argsort(order))[part] = table[range(channels), case.pixels].transpose(2, 0, 1)
    strides = memory.transpose(np.argsort(order)).strides
    assert not any(render([case.program.write(memory.ctypes.data, strides, table.tobytes(), size)]))
    np.testing.assert_array_equal(memory, want)


def test_a_crop_reaches_back_into_the_resize():
    def begun():
        return ImageProgram(90, 90, 3).resize(50, 60, 2)

    def recoloured(program):
        return program.mirror(1).turn_hue(9).blend(0, 1.2).blend(2, 0.4).grey(3)

    assert recoloured(begun()).crop(1, 20, 5).fields == recoloured(begun().crop(1, 20, 35)).fields


def test_only_moves_are_free():
    program = ImageProgram(9, 9, 3).read(0, (1, 27, 3)).mirror(0).turn().reverse_channels()
    assert not program.crop(0, 4, 1).is_costly
    assert program.grey(1).mirror(0).copy().is_costly


@pytest.mark.parametrize(
    ("channels", "method", "arguments"),
    [
        (3, "crop", (0, 4, 6)),
        (3, "look_up", (bytes(256),)),
        (3, "border", ((1, -1, 0, 0), bytes(3))),
        (3, "paste", (0, (1, 0, 0), 5, 5, 5, 1)),
        (3, "write", (0, (1, 1, 1), bytes(768 * 3), 3)),
        (2, "resize", (4, 4, 2)),
        (4, "grey", (1,)),
        (4, "blend", (0, 1.5)),
        (2, "turn_hue", (3,)),
    ],
)
def test_a_refusal_leaves_the_program_as_it_was(channels, method, arguments):
    program = ImageProgram(9, 9, channels)
    before = vars(program.copy())
    with pytest.raises(Unsupported):
        getattr(program, method)(*arguments)
    assert vars(program.copy()) == before
