"""`stoker.sources.VideoFrames`."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from stoker.cache.released import view_planes
from stoker.cache.scope import scope_now, shared
from stoker.compiler.datasets.recognise import register
from stoker.notices import warn
from stoker.sources import arguments
from stoker.sources.arguments import Path, Size
from stoker.sources.scanning import OnError, ScannedDataset
from stoker.sources.video.files import find_videos
from stoker.sources.video.frames import ClipLayout, FrameRequest, fetch
from stoker.sources.video.index import Video
from stoker.sources.video.plan import Frames
from stoker.sources.video.saved import index_of
from stoker.sources.video.streams import pyav


class VideoFrames(ScannedDataset):
    """The frames or clips of videos, as upright uint8 RGB tensors: (C, H, W) or (T, C, H, W).

    Args:
        paths: a file, a folder or a list of them. A folder gives its videos, at any depth, sorted.
        size: resize to (height, width).
        clip_length: a sample is this many consecutive frames.
        stride: frames from the start of one sample to the start of the next.
        labels: one for each video, in order or as a dict by path or name. A sample is then
            (tensor, label).
        transform: called on each sample's tensor.
        on_error: "skip" leaves out the videos that cannot be read, and lists them in `skipped`.
    """

    _NOUN = "videos"

    def __init__(
        self,
        paths: Path | Iterable[Path],
        *,
        size: Size | None = None,
        clip_length: int | None = None,
        stride: int = 1,
        labels: Any = None,
        transform: Callable[[torch.Tensor], Any] | None = None,
        on_error: OnError = "raise",
    ) -> None:
        pyav()
        self.size = arguments.checked_size(size)
        self.transform = arguments.checked_transform(transform)
        self._stride = arguments.checked_count(stride, "stride")
        self._clip_length = (
            None if clip_length is None else arguments.checked_count(clip_length, "clip_length")
        )
        inputs, unreadable = find_videos(arguments.given_paths(paths, "paths"))
        self._videos = self._scan(inputs, index_of, labels, on_error, unreadable=unreadable)
        counts = [self._layout().samples_in(len(video)) for video in self._videos]
        if 0 in counts:
            short = (
                f"shorter than clip_length={clip_length}, such as {self.paths[counts.index(0)]!r}"
            )
            if not any(counts):
                raise ValueError(f"All of the videos are {short}. Choose a shorter clip.")
            warn(f"{counts.count(0)} of the videos are {short}, and give no sample.", UserWarning)
        self._starts = np.cumsum([0, *counts], dtype=np.int64)
        # Opened now, so that the workers of torch's own loader inherit it too.
        shared.open()

    @property
    def paths(self) -> tuple[str, ...]:
        """The videos, in the order of their samples and labels."""
        return tuple(video.path for video in self._videos)

    @property
    def clip_length(self) -> int | None:
        return self._clip_length

    @property
    def stride(self) -> int:
        return self._stride

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        number = arguments.checked_index(index, int(self._starts[-1]))
        owner = int(self._starts.searchsorted(number, "right")) - 1
        frames = self._read(self._videos[owner], number - int(self._starts[owner]))
        sample = frames if self.transform is None else self.transform(frames)
        return sample if self.labels is None else (sample, self.labels[owner])

    def _kept_paths(self) -> tuple[str, ...]:
        return self.paths

    def _layout(self) -> ClipLayout:
        return ClipLayout(arguments.checked_size(self.size), self._clip_length or 1, self._stride)

    def _read(self, video: Video, sample: int) -> torch.Tensor:
        path, layout, cache_client = video.path, self._layout(), scope_now().cache_client
        request, numbers = FrameRequest(video, layout), layout.frames_of(sample)
        request.want(numbers)
        fetch([request], cache_client)
        if request.error:
            raise request.error
        if cache_client:
            cache_client.count(not request.decoded, bool(request.decoded))
        frames = [view_planes(request.found[number], np.uint8) for number in numbers]
        if len({frame.shape for frame in frames}) > 1:
            raise ValueError(f"The frames of {path!r} change size within a clip. Pass size=.")
        return torch.from_numpy(np.stack(frames) if self._clip_length else frames[0].copy())


register(VideoFrames, lambda dataset, _: Frames(dataset, VideoFrames))
