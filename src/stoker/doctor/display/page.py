"""A profile as HTML, with no script and no other file. All text passes through `_safe`."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence

from stoker.compiler.steps import printable
from stoker.doctor.display import words
from stoker.doctor.display.timeline import timeline
from stoker.doctor.measurements import Breakdown, Diagnosis
from stoker.doctor.source_lines import SourceLine
from stoker.units import duration

# Every rule is under one class, as a notebook shows this beside its own styles.
_STYLE = """
.stoker{--wait:#e07b39;--step:#3b74b8;--io:#8e63b5;--good:#2c8a5b;--dim:#667080;--line:#e1e4e9;
 font:15px/1.5 system-ui,sans-serif;color:#1c232d;background:#fff;max-width:920px;margin:auto;
 padding:24px;overflow-wrap:anywhere;text-align:left}
.stoker h1{font-size:24px;margin:0}
.stoker h2{font-size:17px;margin:28px 0 8px}
.stoker p{margin:4px 0}
.stoker .dim,.stoker th{color:var(--dim);font-size:13px;font-weight:400}
.stoker .verdict{font-size:17px;margin:14px 0;padding:12px 16px;background:#f6f7f9;
 border-left:4px solid var(--wait)}
.stoker .verdict.fine{border-color:var(--good)}
.stoker .verdict.next{font-size:15px;margin:0;border-color:var(--step)}
.stoker .busy{margin:0 0 14px;padding:8px 16px;background:#fdf3e1}
.stoker table{border-collapse:collapse;width:100%;font-size:14px;table-layout:auto}
.stoker td,.stoker th{padding:4px 14px 4px 0;text-align:left;vertical-align:middle;
 border-bottom:1px solid var(--line);background:#fff}
.stoker th,.stoker .number{white-space:nowrap}
.stoker .number{text-align:right;font-variant-numeric:tabular-nums;width:1%}
.stoker .bars{width:36%}
.stoker .bar{display:flex;height:12px}
.stoker .key i{display:inline-block;width:10px;height:10px;margin:0 5px 0 14px}
.stoker .key{float:right;color:var(--dim);font-size:13px;font-weight:400}
.stoker ol,.stoker ul{padding-left:22px;margin:10px 0 0}
.stoker li{margin-bottom:10px}
.stoker b.gain{display:block;font-weight:600;color:var(--good)}
.stoker code{font:13px ui-monospace,monospace;background:#f1f3f6;padding:1px 5px}
.stoker svg{width:100%;height:auto;font-size:12px;fill:var(--dim)}
"""


def page(profile: Diagnosis) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>Stoker doctor: {_safe(profile.subject)}</title></head>"
        f"<body>{fragment(profile)}</body></html>\n"
    )


def fragment(profile: Diagnosis) -> str:
    body = "\n".join(_sections(profile))
    # The two classes keep a notebook from typesetting what lies between dollar signs.
    return f'<style>{_STYLE}</style><div class="stoker tex2jax_ignore mathjax_ignore">{body}</div>'


def _sections(profile: Diagnosis) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in profile.versions.items())
    fine = " fine" if profile.bottleneck == "model" else ""
    yield f"<h1>Bottleneck: {_safe(profile.bottleneck)}</h1>"
    yield f'<p class="dim">{_safe(f"{profile.subject} · {versions} · {profile.cores} cores")}</p>'
    yield f'<p class="verdict{fine}">{_safe(profile.verdict)}</p>'
    if warning := words.busy_warning(profile):
        yield f'<p class="busy">{_safe(warning)}</p>'
    rows = (f"<tr><th>{_safe(name)}<td>{_safe(value)}" for name, value in words.facts(profile))
    yield f"<table>{''.join(rows)}</table>"
    if profile.advice:
        yield "<h2>Advice, by measured gain</h2><ol>"
        for each in profile.advice:
            gain = f'<b class="gain">{_safe(words.prediction(each))}</b>'
            yield f"<li>{_with_code(each.text)} {gain}{_line(words.line_to_edit(each))}</li>"
        yield "</ol>"
    if profile.findings:
        items = (f"<li>{_safe(each.text)}{_line(each.place)}</li>" for each in profile.findings)
        yield f"<h2>Also found</h2><ul>{''.join(items)}</ul>"
    if len(profile.trials) > 1:
        yield from _trials(profile)
    yield _heading("Timeline", wait="waiting for data", step="step")
    yield timeline(profile.loop.timeline)
    if profile.breakdown:
        yield from _breakdown(profile.breakdown, profile.loop.step_seconds)
    if profile.sweep:
        yield from _sweep(profile)
    if profile.notes:
        yield "<h2>Notes</h2>"
        yield from (f'<p class="dim">{_safe(note)}</p>' for note in profile.notes)
    yield f'<h2>Next step</h2><p class="verdict next">{_with_code(words.next_step(profile))}</p>'


def _breakdown(breakdown: Breakdown, step: float) -> Iterator[str]:
    longest = max(step, *(stage.seconds for stage in breakdown.stages))
    rows = [
        [
            _cell(stage.name),
            _number(stage.seconds),
            _bar(longest, wait=stage.cpu_seconds, io=stage.blocked_seconds),
            _cell(stage.place.short if stage.place else "", "dim"),
        ]
        for stage in breakdown.stages
    ]
    rows.append([_cell("The step"), _number(step), _bar(longest, step=step), _cell("")])
    yield _heading("What one batch costs", wait="on the CPU", io="waiting for I/O", step="step")
    yield _table(("Stage", "Time>", "", "Where"), rows)
    yield _heading(words.slowest_title(breakdown))
    yield _table(
        ("Time>", "Index", "File" if any(each.file for each in breakdown.slowest) else ""),
        ([_number(s.seconds), _cell(s.index), _cell(s.file or "")] for s in breakdown.slowest),
    )


def _trials(profile: Diagnosis) -> Iterator[str]:
    longest = max(trial.epoch_seconds for trial in profile.trials)
    advised = [each.trial for each in profile.advice]
    rows = (
        [
            _cell(words.trial_name(profile, trial)),
            _number(trial.first_epoch_seconds),
            _number(trial.epoch_seconds),
            _bar(longest, **{"good" if trial in advised else "wait": trial.epoch_seconds}),
        ]
        for trial in profile.trials
    )
    yield _heading("Trials: the time of an epoch with each setting", good="advised")
    yield _table(("Setting", "First epoch>", "Later>", ""), rows)


def _sweep(profile: Diagnosis) -> Iterator[str]:
    names = ("num_workers", "pin_memory", "persistent_workers")
    longest = max(trial.epoch_seconds for trial in profile.sweep)
    rows = (
        [
            _cell(trial.library),
            *(_cell(trial.arguments.get(name, "")) for name in names),
            _number(trial.first_epoch_seconds),
            _number(trial.epoch_seconds),
            _bar(longest, **{"good" if trial.library == "stoker" else "wait": trial.epoch_seconds}),
        ]
        for trial in profile.sweep
    )
    yield _heading(words.sweep_title(profile))
    yield _table(("Loader", *names, "First epoch>", "Later>", ""), rows)


def _safe(value: object) -> str:
    return html.escape(printable(str(value)))


def _with_code(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", _safe(text))


def _heading(title: str, **key: str) -> str:
    swatches = (f'<i style="background:var(--{c})"></i>{name}' for c, name in key.items())
    return f'<h2><span class="key">{"".join(swatches)}</span>{_safe(title)}</h2>'


def _line(place: SourceLine | None) -> str:
    return f'<p class="dim">{_safe(place)} <code>{_safe(place.source)}</code></p>' if place else ""


def _table(headers: Sequence[str], rows: Iterable[list[str]]) -> str:
    """A header that ends in ">" is over numbers."""
    head = (f'<th class="number">{h[:-1]}' if h.endswith(">") else f"<th>{h}" for h in headers)
    return f"<table><tr>{''.join(head)}{''.join('<tr>' + ''.join(row) for row in rows)}</table>"


def _cell(value: object, style: str = "") -> str:
    return f'<td class="{style}">{_safe(value)}'


def _number(seconds: float) -> str:
    return _cell(duration(seconds), "number")


def _bar(longest: float, **seconds: float) -> str:
    parts = (
        f'<i style="width:{each / (longest or 1):.2%};background:var(--{colour})"></i>'
        for colour, each in seconds.items()
    )
    return f'<td class="bars"><div class="bar">{"".join(parts)}</div>'
