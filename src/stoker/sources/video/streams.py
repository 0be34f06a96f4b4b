"""Opens a file's video stream and decodes it, with errors that name the file."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from stoker.sources.arguments import MAX_PIXELS, library

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def pyav() -> Any:
    return library("av", "video")


def unreadable(path: str, cause: object) -> ValueError:
    return ValueError(
        f"Cannot read the video {path!r}: {getattr(cause, 'strerror', None) or cause}. "
        "Copy it again, re-encode it with ffmpeg, or leave it out."
    )


def open_stream(path: str, strict: bool = True) -> tuple[Any, Any]:
    """The container, which the caller closes, and its first video stream that is not a cover."""
    av, limit = pyav(), {"max_pixels": str(MAX_PIXELS)}
    try:
        container = av.open(path, options=limit, metadata_errors="ignore")
    except av.FFmpegError as error:
        raise unreadable(path, error) from None
    try:
        cover = av.stream.Disposition.attached_pic
        stream = next((s for s in container.streams.video if not s.disposition & cover), None)
        if stream is None:
            raise unreadable(path, "it has no video stream")
        codec = stream.codec_context
        if codec is None:
            raise unreadable(path, "this build of PyAV has no decoder for it")
        if not 0 < codec.width * codec.height <= MAX_PIXELS:
            cause = f"its frames have no size, or one over the limit of {MAX_PIXELS:,} pixels"
            raise unreadable(path, cause)
    except ValueError:
        container.close()
        raise
    # A decoder's threads would not survive a fork.
    codec.thread_count = 1
    # By default FFmpeg hides damage, with whatever it had decoded before.
    codec.options = {**limit, "err_detect": "explode"} if strict else limit
    return container, stream


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    for packet in container.demux(stream):
        if packet.pts is None and packet.size:
            packet.pts = packet.dts
        # Any other empty packet would end the decoding.
        if packet.size or packet.dts is None:
            yield packet


def decoded(packets: Iterable[Any]) -> Iterator[Any]:
    begun = False
    for packet in packets:
        begun = begun or packet.is_keyframe
        try:
            frames = packet.decode()
        except pyav().InvalidDataError:
            # A recording may begin in the middle of a group.
            if begun:
                raise
        else:
            yield from frames


def is_cut_short(path: str, stream: Any) -> bool:
    """Whether the container says that it is longer than the file, which FFmpeg lets pass."""
    with open(path, "rb") as file:
        head, size = file.read(256), os.fstat(file.fileno()).st_size
    if head.startswith(b"RIFF"):
        return size < int.from_bytes(head[4:8], "little") < 0xFFFFFFFF
    if head.startswith(_MATROSKA) and 0 < (at := head.find(_SEGMENT) + 4) - 4 < len(head) - 12:
        width = 9 - head[at].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[at : at + width], "big") & unknown
        return length != unknown and at + width + length > size
    entries = stream.index_entries
    if head[4:8] == b"ftyp" and len(entries):
        last = entries[len(entries) - 1]
        return bool(last.pos + last.size > size)
    return False
