"""Puts off `stack` of tails, so that each frame of a clip is written once, into its place."""

from typing import Any

import torch

from stoker.compiler.recorded.fused.arrays import LazyArray
from stoker.compiler.recorded.handles import Lazy
from stoker.memory.strides import strides_of
from stoker.ops.image.lazy import run
from stoker.ops.image.program import ImageProgram


class LazyClip(Lazy):
    """A handle for a contiguous tensor, whose first axis counts the frames."""

    __slots__ = ("form", "frames", "shape")

    def __init__(self, frames: list[LazyArray]) -> None:
        super().__init__()
        # A later write to a frame changes its handle, and must not change the clip.
        self.frames = [LazyArray(each.pixels, each.form) for each in frames]
        self.form, self.shape = frames[0].form, (len(frames), *frames[0].shape)

    def programs_into(self, out: torch.Tensor) -> list[ImageProgram]:
        address, (step, *strides) = out.data_ptr(), strides_of(out)
        return [
            frame.program_into(address + number * step, strides)
            for number, frame in enumerate(self.frames)
        ]

    def force(self) -> Any:
        out = torch.empty(self.shape, dtype=self.form.probe.dtype, device="cpu")
        run(self.programs_into(out))
        self.value = out
        return out


def clip_of(frames: list[Any]) -> LazyClip | None:
    """For `torch.stack(frames)`. With other strides, torch may make the clip channels-last."""
    if not frames or any(type(each) is not LazyArray for each in frames):
        return None
    first, shape = frames[0].form.probe, frames[0].shape
    if type(first) is not torch.Tensor or 1 in shape or not first.is_contiguous():
        return None
    facts = (type(first), first.dtype, frames[0].form.strides, shape)
    others = ((type(f.form.probe), f.form.probe.dtype, f.form.strides, f.shape) for f in frames)
    return LazyClip(frames) if all(each == facts for each in others) else None
