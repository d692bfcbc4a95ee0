"""Tables on a terminal, or in a pipe."""

import shutil
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from npu_tts.profiler.tables import Table

_PIPE_WIDTH = 120


def printable(text: str) -> str:
    """A name from a capture may hold anything, escape sequences included."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def show(tables: Iterable[Table], stderr: bool = False) -> None:
    console = Console(stderr=stderr, width=shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns, highlight=False)
    for table in tables:
        titled = any(table.headers)
        grid = Grid(box=box.SIMPLE_HEAD if titled else None, show_header=titled, show_edge=False, pad_edge=False)
        for header in table.headers:
            numeric = header.startswith(">")
            grid.add_column(
                header.lstrip(">"), justify="right" if numeric else "left", overflow="fold", no_wrap=numeric
            )
        for row in table.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(table.title, "bold"), grid, *([Text(table.note, "dim")] if table.note else []))
        console.print()
