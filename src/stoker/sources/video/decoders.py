"""Open decoders that know which frame comes next, and the few that each process keeps."""

import os
import threading
from collections.abc import Generator, Iterator
from functools import cache
from itertools import chain, dropwhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.sources.arguments import Size
from stoker.sources.video import streams
from stoker.sources.video.index import Video, checksum

# Besides these, each thread has one while it decodes.
MAX_IDLE = 8
_NOWHERE = -1


class WrongFrame(Exception):
    """The decoder did not give the frame that the index has in that place."""


class Decoder:
    def __init__(self, video: Video) -> None:
        self.video, self.position = video, _NOWHERE
        self._container: Any = None
        self._stream: Any = None
        self._frames: Iterator[Any] = iter(())
        # Two scalers, as one is slow to switch between settings.
        scaler = streams.pyav().video.reformatter.VideoReformatter
        self._scaler, self._checker = scaler(), scaler()

    def close(self) -> None:
        self.position, self._frames = _NOWHERE, iter(())
        if self._container is not None:
            self._container.close()
        self._container = self._stream = None

    def move_to(self, group: int) -> None:
        video, self.position = self.video, _NOWHERE
        if group == 0:
            self._frames = streams.decoded(self._packets_from(0))
            self.position = 0
            return
        time = int(video.times[group])
        # Some containers seek too far.
        for earlier in (group, group - 1):
            packets = self._packets_from(earlier)
            key = next((p for p in packets if p.is_keyframe and (p.pts or 0) >= time), None)
            if key is not None and key.pts == time:
                break
        else:
            raise WrongFrame
        # Frames that are shown before their keyframe belong to the group before.
        frames = dropwhile(lambda f: (f.pts or 0) < time, streams.decoded(chain([key], packets)))
        first = next(frames, None)
        if first is None or not first.key_frame:
            raise WrongFrame
        self._frames, self.position = chain([first], frames), int(video.starts[group])

    def advance(self) -> Any:
        number, self.position = self.position, _NOWHERE
        frame = next(self._frames, None)
        if frame is None:
            raise WrongFrame
        mark = checksum(frame, self._checker) if self.video.by_pixels else frame.pts
        if mark != self.video.marks[number] or (frame.is_corrupt and not self.video.by_pixels):
            raise WrongFrame
        self.position = number + 1
        return frame

    def planes(self, frame: Any, size: Size | None) -> NDArray[np.uint8]:
        """The frame as upright RGB: a view with any strides."""
        transposed, rows, columns = self.video.turn
        height, width = (size[::-1] if transposed else size) if size else (None, None)
        rgb = self._scaler.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        planes: NDArray[np.uint8] = rgb.transpose((2, 1, 0) if transposed else (2, 0, 1))
        return planes[:, ::rows, ::columns]

    def _packets_from(self, group: int) -> Iterator[Any]:
        # A seek may miss the very first frame, so the file is opened again.
        if group == 0 or self._container is None:
            self.close()
            # Strict decoding would report a seek into an open group as damage. Where there are
            # checksums, they show damage without it.
            strict = not self.video.by_pixels
            self._container, self._stream = streams.open_stream(self.video.path, strict)
        if group:
            self._container.seek(int(self.video.times[group]), stream=self._stream)
        return streams.packets_of(self._container, self._stream)


def frames_near(video: Video, number: int) -> Generator[tuple[int, Any, Decoder], None, None]:
    """The frames of one group in order, from `number` or before it. The caller closes this."""
    group = video.group_of(number)
    start, stop = video.starts[group : group + 2].tolist()
    pool = _pool_of(os.getpid())
    decoder = pool.take(video, range(start, number + 1))
    # The groups to start from, tried in turn. None means going on from where the decoder is.
    origins: list[int | None] = [None] if start <= decoder.position <= number else []
    origins += dict.fromkeys((group, max(group - 1, 0), 0))
    try:
        for origin in origins:
            position = _NOWHERE
            try:
                if origin is not None:
                    decoder.move_to(origin)
                while (position := decoder.position) < stop:
                    frame = decoder.advance()
                    if position >= start:
                        start = position + 1
                        yield position, frame, decoder
                return
            except WrongFrame:
                decoder.close()
            except streams.pyav().FFmpegError as error:
                decoder.close()
                # After a whole group has decoded well, the fault is in the file, not the seek.
                run_up = origin == group - 1 and position >= video.starts[group]
                if origin == 0 or (run_up and not video.by_pixels):
                    raise streams.unreadable(video.path, error) from None
        raise WrongFrame
    finally:
        pool.give_back(decoder)


class _DecoderPool:
    def __init__(self) -> None:
        self._idle: list[Decoder] = []  # the longest unused first
        self._lock = threading.Lock()

    def take(self, video: Video, positions: range) -> Decoder:
        with self._lock:
            own = [each for each in self._idle if each.video is video]
            if own:
                decoder = next((each for each in own if each.position in positions), own[0])
                self._idle.remove(decoder)
                return decoder
        return Decoder(video)

    def give_back(self, decoder: Decoder) -> None:
        if decoder.position != _NOWHERE:
            with self._lock:
                self._idle.append(decoder)
                if len(self._idle) <= MAX_IDLE:
                    return
                decoder = self._idle.pop(0)
        decoder.close()


@cache
def _pool_of(process: int) -> _DecoderPool:
    """A forked child must not use its parent's decoders, which share their file offsets."""
    return _DecoderPool()
