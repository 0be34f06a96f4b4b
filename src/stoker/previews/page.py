"""A preview as HTML, with no script and no other file. All text passes through `_safe`."""

import html
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from stoker.compiler.steps import printable
from stoker.previews.drawings import Drawing
from stoker.previews.fields import BatchField, range_text, shortened, value_text
from stoker.previews.pictures import class_colour, paint, side_for

HEADERS = ("Field", "Shape", "dtype", "Range")
_MOST_CAPTIONS, _MOST_IN_LEGEND, _MOST_CELLS = 3, 32, 2048

# Every rule is under one class, as a notebook shows this beside its own styles. Text and background
# take the notebook's colours, and lines are a see-through grey, which suits light and dark.
_STYLE = """
.stoker-preview{font:14px/1.45 system-ui,sans-serif;text-align:left;min-width:0}
div.stoker-preview p{margin:6px 0;max-width:110ch;overflow-wrap:anywhere;text-align:left}
.stoker-preview .sp-scroll{overflow-x:auto;margin:10px 0}
div.stoker-preview .sp-scroll table{border-collapse:collapse;border:0;margin:0;width:auto;
 table-layout:auto;font-size:13px;color:inherit}
div.stoker-preview .sp-scroll table tr{background:none}
div.stoker-preview .sp-scroll :is(td,th){padding:3px 18px 3px 0;text-align:left;vertical-align:top;
 border:0;border-bottom:1px solid #8884;max-width:none}
.stoker-preview th{font-weight:600;white-space:nowrap}
.stoker-preview td span{display:block;width:max-content;max-width:42ch;overflow-wrap:anywhere;
 white-space:pre-wrap}
.stoker-preview .sp-name{font:12.5px/1.5 ui-monospace,monospace}
.stoker-preview .sp-bad{background:#f0f3;font-weight:600}
.stoker-preview .sp-grid{display:flex;flex-wrap:wrap;gap:12px 16px;margin:12px 0}
.stoker-preview .sp-sample{display:flex;flex-direction:column;max-width:100%;font-size:12px}
.stoker-preview .sp-pictures{display:flex;flex-wrap:wrap;gap:3px 5px}
.stoker-preview .sp-pictures>div{max-width:100%}
div.stoker-preview .sp-pictures img{display:block;margin:0;max-width:100%;height:auto;
 outline:1px solid #8884;background:none}
.stoker-preview .sp-caption{width:0;min-width:100%;overflow-wrap:anywhere}
.stoker-preview .sp-dim{opacity:.72}
.stoker-preview .sp-key{display:inline-block;margin-right:5px}
.stoker-preview .sp-key i{display:inline-block;width:10px;height:10px;margin-right:4px;
 outline:1px solid #888}
"""


def page(title: str, fragment: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
        f'<title>{_safe(title)}</title></head><body style="margin:20px">{fragment}</body></html>\n'
    )


def table_row(field: BatchField) -> tuple[str, ...]:
    return _name(field), field.shape, shortened(field.dtype, 80), field.range


def fragment(
    title: str, fields: list[BatchField], drawings: list[Drawing], notes: list[str]
) -> str:
    parts = [f"<p><b>{_safe(title)}</b></p>"]
    if fields:
        parts.append(_table(HEADERS, map(_field_cells, fields)))
    parts += (f"<p>{_safe(note)}</p>" for note in notes)
    parts += _explanations(drawings)
    drawn = {each.field.name for each in drawings}
    rest = [each for each in fields if each.samples and each.by_sample and each.name not in drawn]
    together, side = [each for each in drawings if each.field.by_sample], side_for(drawings)
    if together:
        captions = [each for each in rest if _is_short(each)][:_MOST_CAPTIONS]
        parts.append(_grid(together, side, captions))
        rest = [each for each in rest if not any(each is caption for caption in captions)]
    for each in drawings:
        if not each.field.by_sample:
            said = f"The first entries of {_name(each.field)}. Its length is not the batch size."
            parts.append(f"<p>{_safe(said)}</p>{_grid([each], side, [])}")
    parts += _values(rest)
    body = "\n".join(parts)
    # The two classes keep a notebook from typesetting what lies between dollar signs.
    classes = "stoker-preview tex2jax_ignore mathjax_ignore"
    return f'<style>{_STYLE}</style><div class="{classes}">{body}</div>'


def _field_cells(field: BatchField) -> list[str]:
    styles = ("sp-name", "", "", "sp-bad" if field.nans or field.infinities else "")
    return [_span(text, style) for text, style in zip(table_row(field), styles, strict=True)]


def _explanations(drawings: list[Drawing]) -> Iterator[str]:
    """Fields that are drawn alike, such as a list of crops, share one."""
    names: dict[str, list[str]] = {}
    for each in drawings:
        legend = _legend(each) if each.kind == "mask" else ""
        names.setdefault(f"{_span(each.text, 'sp-dim')} {legend}", []).append(_name(each.field))
    return (f"<p>{_span(', '.join(alike), 'sp-name')}: {said}</p>" for said, alike in names.items())


def _legend(mask: Drawing) -> str:
    planes = (plane for each in mask.planes.values() for plane in each.all)
    labels = np.unique(np.concatenate([np.unique(plane) for plane in planes])).astype(np.int64)
    keys = [
        f'<span class="sp-key"><i style="background:rgb{class_colour(label)}"></i>{label}</span>'
        for label in labels[:_MOST_IN_LEGEND].tolist()
    ]
    more = len(labels) - len(keys)
    return " ".join(keys) + (f" and {more:,} more" if more else "")


def _grid(drawings: list[Drawing], side: int, captions: list[BatchField]) -> str:
    cards = []
    for number in sorted({number for each in drawings for number in each.planes}):
        present = (each for each in drawings if number in each.planes)
        pictures = "".join(_picture(each, number, side, len(drawings) > 1) for each in present)
        said = [_caption(each, number) for each in captions if number in each.samples]
        caption = f"<b>#{number}</b> {'<br>'.join(said)}"
        cards.append(
            f'<div class="sp-sample"><div class="sp-pictures">{pictures}</div>'
            f'<div class="sp-caption">{caption}</div></div>'
        )
    return f'<div class="sp-grid">{"".join(cards)}</div>'


def _caption(field: BatchField, number: int) -> str:
    text = value_text(field.samples[number])
    if number in field.class_names:
        text += f" ({field.class_names[number]})"
    return f"{_span(shortened(field.key, 30) + ':', 'sp-dim')} {_span(text)}"


def _picture(drawing: Drawing, number: int, side: int, is_named: bool) -> str:
    png, name = paint(drawing, number, side), _name(drawing.field)
    planes, key = drawing.planes[number], shortened(drawing.field.key, 30)
    ends = range_text(*planes.range) if drawing.scale.is_own_range else ""
    said = " · ".join(filter(None, [key * is_named, planes.chosen, ends]))
    return (
        f'<div><img alt="{_safe(f"{name} of sample {number}")}" width="{png.width}" '
        f'height="{png.height}" src="data:image/png;base64,{b64encode(png.data).decode()}">'
        f'<div class="sp-caption sp-dim">{_safe(said)}</div></div>'
    )


def _values(fields: list[BatchField]) -> Iterator[str]:
    numbers = sorted({number for each in fields for number in each.samples})
    if not numbers:
        return
    shown = fields[: _MOST_CELLS // len(numbers)]
    rows = (
        [str(n), *(_span(value_text(f.samples[n])) if n in f.samples else "" for f in shown)]
        for n in numbers
    )
    yield _table(["Sample", *map(_name, shown)], rows)
    if len(shown) < len(fields):
        yield f"<p>To see the values of {len(fields) - len(shown)} more fields, lower samples=.</p>"


def _is_short(field: BatchField) -> bool:
    return all(len(value_text(value)) <= 24 for value in field.samples.values())


def _name(field: BatchField) -> str:
    return shortened(field.name, 80)


def _table(headers: Sequence[str], rows: Iterable[list[str]]) -> str:
    head = "".join(f"<th>{_safe(each)}</th>" for each in headers)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="sp-scroll"><table><tr>{head}</tr>{body}</table></div>'


def _span(text: str, style: str = "") -> str:
    return f'<span class="{style}">{_safe(text)}</span>' if style else f"<span>{_safe(text)}</span>"


def _safe(text: str) -> str:
    return html.escape(printable(text))
