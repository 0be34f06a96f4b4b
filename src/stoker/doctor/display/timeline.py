"""Draws the watched batches as SVG: a column for each, its wait below its step."""

from collections.abc import Iterator, Sequence
from math import ceil

from stoker.doctor.measurements import Tick
from stoker.units import duration

_LEFT, _TOP, _WIDTH, _HEIGHT = 62, 22, 810, 150
_MOST_COLUMNS = 400
_LABEL_WIDTH = 70


def timeline(ticks: Sequence[Tick]) -> str:
    size = f"{_LEFT + _WIDTH} {_TOP + _HEIGHT + 22}"
    shapes = "".join(_shapes(ticks)) if ticks else ""
    return f'<svg viewBox="0 0 {size}" role="img" aria-label="Each batch\'s time">{shapes}</svg>'


def _shapes(ticks: Sequence[Tick]) -> Iterator[str]:
    totals = sorted(tick.wait + tick.step for tick in ticks)
    # One very long wait would flatten all the others, so it is cut off.
    ceiling = min(totals[-1], 4 * totals[len(totals) * 9 // 10]) or 1
    floor, pitch = _TOP + _HEIGHT, _WIDTH / len(ticks)
    for share in (0, 0.5, 1):
        y = floor - share * _HEIGHT
        label = duration(share * ceiling) if share else "0"
        yield f'<path d="M{_LEFT} {y}h{_WIDTH}" stroke="var(--line)"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{label}</text>'
    group = ceil(len(ticks) / _MOST_COLUMNS)
    for first in range(0, len(ticks), group):
        some = ticks[first : first + group]
        tick = max(some, key=lambda each: each.wait + each.step)
        wait = min(tick.wait / ceiling, 1) * _HEIGHT
        step = min(tick.step / ceiling * _HEIGHT, _HEIGHT - wait)
        column = f'x="{_LEFT + first * pitch:.1f}" width="{len(some) * pitch * 0.85:.2f}"'
        yield (
            f"<g><title>At {duration(tick.at)}: waited {duration(tick.wait)}, "
            f"step {duration(tick.step)}</title>"
            f'<rect {column} y="{floor - wait:.1f}" height="{wait:.1f}" fill="var(--wait)"/>'
            f'<rect {column} y="{floor - wait - step:.1f}" height="{step:.1f}" fill="var(--step)"/>'
            "</g>"
        )
    free = 0.0
    for number, tick in enumerate(ticks):
        x = _LEFT + number * pitch
        starts = number == 0 or tick.epoch != ticks[number - 1].epoch
        if starts and free <= x <= _LEFT + _WIDTH - _LABEL_WIDTH:
            free = x + _LABEL_WIDTH
            yield f'<path d="M{x:.1f} 4V{floor}" stroke="var(--dim)" stroke-dasharray="2 3"/>'
            yield f'<text x="{x + 4:.1f}" y="14">epoch {tick.epoch + 1}</text>'
    yield f'<text x="{_LEFT}" y="{floor + 17}">batch 1</text>'
    end = f"batch {len(ticks):,}, at {duration(ticks[-1].at)}"
    yield f'<text x="{_LEFT + _WIDTH}" y="{floor + 17}" text-anchor="end">{end}</text>'
