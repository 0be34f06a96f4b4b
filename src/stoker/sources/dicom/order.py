"""Puts the frames of one series in spatial order, or says why they have none."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from stoker.sources.dicom.headers import Header

# Direction cosines are stored with few digits. Distances are in millimetres.
_SAME_DIRECTION, _SAME_PLACE = 1e-3, 1e-4


def in_order(headers: Sequence[Header]) -> list[tuple[Header, int]]:
    """Each frame as its file's header and its number in that file."""
    frames = [(header, n) for header in headers for n in range(len(header.positions))]
    placed = [bool(header.positions[n] and header.orientations[n]) for header, n in frames]
    if all(placed):
        return _by_position(frames)
    if any(placed):
        pair = (frames[placed.index(True)][0], frames[placed.index(False)][0])
        raise _ambiguous(*pair, "only the first has a position and an orientation")
    located = [header for header in headers if header.origin]
    if other := next((each for each in located if each.origin != located[0].origin), None):
        cause = "they lie at different positions, but lack an orientation or one for each frame"
        raise _ambiguous(located[0], other, cause)
    ranked = sorted(headers, key=lambda header: header.instance or 0)
    for first, second in pairwise(ranked):
        if first.instance == second.instance or None in (first.instance, second.instance):
            raise _ambiguous(first, second, "they have no positions, nor distinct instance numbers")
    return [(header, n) for header in ranked for n in range(len(header.positions))]


def _by_position(frames: list[tuple[Header, int]]) -> list[tuple[Header, int]]:
    axes = np.array([header.orientations[n] for header, n in frames])
    tilts = np.abs(axes - axes[0]).max(axis=1)
    if tilts.max() > _SAME_DIRECTION:
        cause = "they differ in orientation, as a localiser's slices do"
        raise _ambiguous(frames[0][0], frames[int(tilts.argmax())][0], cause)
    positions = np.array([header.positions[n] for header, n in frames])
    depths = (positions * np.cross(axes[0, :3], axes[0, 3:])).sum(axis=1)
    order = depths.argsort(kind="stable").tolist()
    for first, second in pairwise(order):
        if depths[second] - depths[first] < _SAME_PLACE:
            cause = "two slices lie at the same position, as copies, echoes and time points do"
            raise _ambiguous(frames[first][0], frames[second][0], cause)
    return [frames[number] for number in order]


def _ambiguous(first: Header, second: Header, cause: str) -> ValueError:
    files = repr(first.path) if first is second else f"{first.path!r} and {second.path!r}"
    return ValueError(
        f"Cannot order the slices of {files}: {cause}. Move each volume's files into a sub-folder "
        "of its own, and name those in series=."
    )
