"""Finds the videos in folders, and warns of those that it leaves out."""

import os

from stoker.notices import warn
from stoker.sources.arguments import absolute
from stoker.sources.folders import Listing, walk
from stoker.sources.labels import Input
from stoker.sources.scanning import some_of

# Another suffix here would shift the samples and labels of existing programs.
_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
)
# The usual companions of videos, which need not be opened to see that they are none.
_NOT_VIDEOS = (
    *(".bmp", ".heic", ".jpeg", ".jpg", ".png", ".thm", ".tif", ".tiff", ".webp"),
    *(".aac", ".flac", ".m4a", ".mp3", ".opus", ".wav"),
    *(".csv", ".json", ".md", ".pdf", ".srt", ".txt", ".vtt", ".xlsx", ".xml"),
    *(".db", ".h5", ".mat", ".npy", ".npz", ".parquet", ".pkl", ".pt", ".pth", ".pyc"),
)
_SNIFFED_BYTES = 1024


def find_videos(paths: list[str]) -> tuple[list[Input], dict[str, OSError]]:
    """The videos, and the folders that have none or cannot be listed."""
    inputs: list[Input] = []
    unreadable: dict[str, OSError] = {}
    left_out: dict[str, list[str]] = {}
    for given in paths:
        if not os.path.isdir(path := absolute(given)):
            inputs.append(Input.of(given))
            continue
        listing = walk(path)
        files = list(filter(_has_video_suffix, listing.files))
        if not (files or listing.unreadable):
            unreadable[path] = FileNotFoundError(
                f"No file in {path!r} ends in one of {', '.join(_SUFFIXES)}. Pass others by name."
            )
        inputs += [Input(file, given, path) for file in files]
        unreadable |= listing.unreadable
        for kind, found in _left_out(listing).items():
            left_out.setdefault(kind, []).extend(found)
    taken, lines = {each.path for each in inputs}, []
    for kind, found in left_out.items():
        if found := [path for path in found if path not in taken]:
            lines.append(f"\n- {kind}: {some_of(found)}")
    if lines:
        warn(
            "These may be videos, but were not taken from the folder. To load them, pass a list of "
            f"the files that you want.{''.join(lines)}",
            UserWarning,
        )
    return inputs, unreadable


def _left_out(listing: Listing) -> dict[str, list[str]]:
    dead = set(listing.dead)
    others = [file for file in listing.files if not file.lower().endswith(_SUFFIXES + _NOT_VIDEOS)]
    hidden = [
        file
        for path in listing.hidden
        for file in (walk(path).files if os.path.isdir(path) else [path])
        # macOS keeps the attributes of a.mp4 in ._a.mp4.
        if not os.path.basename(file).startswith("._")
    ]
    return {
        "Other suffixes": [file for file in others if file not in dead and not _is_text(file)],
        "Hidden": list(filter(_has_video_suffix, hidden)),
        "Links that lead nowhere": [file for file in others if file in dead],
        "Links to a folder that they are in": listing.loops,
        "Not regular files": list(filter(_has_video_suffix, listing.special)),
    }


def _has_video_suffix(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def _is_text(path: str) -> bool:
    """FFmpeg is not asked what a file is, as it may open whatever a playlist names."""
    try:
        with open(path, "rb") as file:
            head = file.read(_SNIFFED_BYTES)
    except OSError:
        return False
    # In a .y4m file, raw pixels follow a line of text.
    return not (b"\0" in head or head.startswith(b"YUV4MPEG"))
