"""A table with lines of text below it, for a terminal and for a notebook."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

# The text takes the notebook's own colour, and the rules are a grey that shows on any background.
_CELL = "text-align:left;vertical-align:top;padding:.3em .8em;border-bottom:1px solid #8885"
_LINE = "margin:.4em 0 0;padding:0 .8em;overflow-wrap:anywhere"
_SHORT = 30  # a cell of at most this many characters stays on one line
# Without these classes, Jupyter would typeset what lies between two dollar signs.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


@dataclass(frozen=True)
class TextTable:
    """Every string in it is shown as text, whatever it holds."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    below: Sequence[str] = ()

    def text(self) -> str:
        rows = [list(map(printable, row)) for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([table, "", *map(printable, self.below)]) if self.below else table

    def html(self) -> str:
        body = "".join(_row("td", row) for row in self.rows)
        below = "".join(f'<p style="{_LINE}">{_escaped(line)}</p>' for line in self.below)
        return (
            f'<div class="{_NO_MATH}" style="overflow-x:auto">'
            '<table style="border-collapse:collapse;table-layout:auto;margin:0;color:inherit">'
            f"<thead>{_row('th', self.header)}</thead><tbody>{body}</tbody></table>{below}</div>"
        )


def printable(text: str) -> str:
    """Escape control characters, as names and messages may come from the user's data."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _escaped(text: str) -> str:
    return escape(printable(text))


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(_cell(tag, text) for text in cells)}</tr>"


def _cell(tag: str, text: str) -> str:
    wrapping = "nowrap" if len(text) <= _SHORT else "normal"
    return f'<{tag} style="{_CELL};white-space:{wrapping}">{_escaped(text)}</{tag}>'
