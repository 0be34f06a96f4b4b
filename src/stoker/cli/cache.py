"""`stoker cache`: lists and clears disk caches."""

from pathlib import Path

from rich.console import Console
from rich.table import Table

from stoker.cache.disk import groups_in, remove
from stoker.compiler.steps import printable
from stoker.home import remembered_directories
from stoker.units import spell_bytes


def run(directory: Path | None, clear: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    total = entries = 0
    for each in [directory] if directory else remembered_directories():
        table = Table("Steps", "Entries", "Size")
        for group in groups_in(each):
            table.add_row(printable(group.about), f"{group.entries:,}", spell_bytes(group.size))
            total, entries = total + group.size, entries + group.entries
            if clear:
                remove(group)
        if table.rows:
            console.print(printable(str(each)), soft_wrap=True)
            console.print(table)
    if not total:
        console.print("Nothing is cached on disk. stoker.Cache(directory=...) turns that on.")
    else:
        console.print(
            f"{'Removed' if clear else 'In all'}: {entries:,} entries, {spell_bytes(total)}."
        )
