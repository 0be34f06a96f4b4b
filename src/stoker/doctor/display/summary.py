"""A profile in the terminal. Only `Text` reaches Rich, so no name is read as markup."""

import io
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from stoker.compiler.steps import printable
from stoker.doctor.display import words
from stoker.doctor.measurements import Breakdown, Diagnosis
from stoker.doctor.source_lines import SourceLine
from stoker.units import duration

_BAR = 10


def plain_text(profile: Diagnosis) -> str:
    file = io.StringIO()
    Console(file=file, width=100, color_system=None, force_jupyter=False).print(summary(profile))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def summary(profile: Diagnosis) -> Group:
    return Group(*_parts(profile))


def _parts(profile: Diagnosis) -> Iterator[RenderableType]:
    colour = "green" if profile.bottleneck == "model" else "yellow"
    title = _text(f"{profile.subject}: {profile.bottleneck}", "bold")
    yield Panel(_text(profile.verdict), title=title, title_align="left", border_style=colour)
    if warning := words.busy_warning(profile):
        yield _grid([(_text("!", "red"), _text(warning, "yellow"))])
    yield _grid((_text(name, "dim"), _text(value)) for name, value in words.facts(profile))
    if profile.advice:
        yield _heading("Advice, by measured gain")
        yield _grid(
            (
                _text(f"{number}."),
                _item(each.text, words.line_to_edit(each), words.prediction(each)),
            )
            for number, each in enumerate(profile.advice, 1)
        )
    if profile.findings:
        yield _heading("Also found")
        yield _grid((_text("!", "red"), _item(each.text, each.place)) for each in profile.findings)
    if len(profile.trials) > 1:
        yield _heading("Trials: the time of an epoch with each setting")
        yield _trials(profile)
    if profile.breakdown:
        yield from _breakdown(profile.breakdown, profile.loop.step_seconds)
    if profile.sweep:
        yield _heading(words.sweep_title(profile))
        yield _sweep(profile)
    if profile.notes:
        yield _heading("Notes")
        yield _grid((_text("-", "dim"), _text(note, "dim")) for note in profile.notes)
    yield _heading("Next step")
    # Not in a grid or a panel, whose padding would be copied with a command.
    yield _text(words.next_step(profile))


def _breakdown(breakdown: Breakdown, step: float) -> Iterator[RenderableType]:
    yield _heading("What one batch costs")
    table = _table("Stage", "Time>", "Waiting>", "", "Where")
    longest = max(step, *(stage.seconds for stage in breakdown.stages)) or 1
    for stage in breakdown.stages:
        where = _text(stage.place.short if stage.place else "", "dim")
        blocked = f"{stage.blocked_seconds / (stage.seconds or 1):.0%}"
        cells = map(_text, (stage.name, duration(stage.seconds), blocked))
        table.add_row(*cells, _bar(stage.seconds / longest, "yellow"), where)
    table.add_row(_text("The step"), _text(duration(step)), "", _bar(step / longest, "blue"))
    yield table
    yield _heading(words.slowest_title(breakdown))
    table = _table("Index", "Time>", "File" if any(s.file for s in breakdown.slowest) else "")
    for sample in breakdown.slowest:
        table.add_row(*map(_text, (sample.index, duration(sample.seconds), sample.file or "")))
    yield table


def _trials(profile: Diagnosis) -> Table:
    table = _table("Setting", "First epoch>", "Later>", "")
    longest = max(trial.epoch_seconds for trial in profile.trials) or 1
    for trial in profile.trials:
        times = map(duration, (trial.first_epoch_seconds, trial.epoch_seconds))
        colour = "green" if trial in (each.trial for each in profile.advice) else "yellow"
        cells = map(_text, (words.trial_name(profile, trial), *times))
        table.add_row(*cells, _bar(trial.epoch_seconds / longest, colour))
    return table


def _sweep(profile: Diagnosis) -> Table:
    names = ("num_workers", "pin_memory", "persistent_workers")
    table = _table("Loader", "Workers>", "Pinned", "Persistent", "First epoch>", "Later>", "")
    longest = max(trial.epoch_seconds for trial in profile.sweep) or 1
    for trial in profile.sweep:
        times = map(duration, (trial.first_epoch_seconds, trial.epoch_seconds))
        cells = (trial.library, *(trial.arguments.get(name, "") for name in names), *times)
        colour = "green" if trial.library == "stoker" else "yellow"
        table.add_row(*map(_text, cells), _bar(trial.epoch_seconds / longest, colour))
    return table


def _text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def _item(text: str, place: SourceLine | None, result: str = "") -> Text:
    lines = [_text(text), *([_text(result, "green")] if result else [])]
    if place:
        lines.append(_text(f"{place}  {place.source}", "dim"))
    return Text("\n").join(lines)


def _heading(title: str) -> Padding:
    return Padding(_text(title, "bold"), (1, 0, 0, 0))


def _bar(share: float, colour: str) -> Text:
    # On Windows, output that goes to a file or a pipe has a legacy encoding.
    line = "━" if Console().encoding.startswith("utf") else "="
    return Text(line * round(share * _BAR), colour)


def _grid(rows: Iterable[tuple[Text, Text]]) -> Padding:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return Padding(grid, (0, 0, 0, 1))


def _table(*headers: str) -> Table:
    """A header that ends in ">" is over numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim")
    for header in headers:
        if header.endswith(">"):
            table.add_column(header[:-1], justify="right", no_wrap=True)
        else:
            table.add_column(header, overflow="fold", no_wrap=not header)
    return table
