"""`npu-tts profile`. Only recording a model imports torch."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from npu_tts.cli import profile_record
from npu_tts.errors import InputError
from npu_tts.platform import outputs
from npu_tts.profiler import page, terminal
from npu_tts.profiler.diff import compare, report_of
from npu_tts.profiler.page.lanes import lanes
from npu_tts.profiler.readers import read_capture
from npu_tts.profiler.report import Report, build
from npu_tts.profiler.tables import Table, diff_tables, report_tables

_CAPTURE = click.Path(exists=True, path_type=Path)


def _check_page(html: Path | None, force: bool, *inputs: str | Path | None) -> None:
    """Refused now, and not after minutes of recording or reading. An earlier page may go, since its capture stays."""
    if html:
        outputs.guard(html, partial(outputs.holds, "<title>npu-tts profile"), force, inputs)


def _outputs(command: Callable[..., None]) -> Callable[..., None]:
    path = click.Path(dir_okay=False, path_type=Path)
    force = click.option("--force", is_flag=True, help=outputs.FORCE_HELP)
    html = click.option("--html", type=path, help="Also write one self-contained page here.")
    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON in the place of tables.")
    return as_json(html(force(command)))


def _put(result: Report, tables: list[Table], as_json: bool, html: Path | None, draw: Callable[[], str]) -> None:
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        terminal.show(tables)
    for warning in result["warnings"]:
        click.echo(f"Warning: {terminal.printable(warning)}", err=True)
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
        outputs.write_text(html, draw())
        click.echo(f"Wrote {html}", err=True)


def _report(path: Path, as_json: bool, html: Path | None, **known: Any) -> None:
    capture = read_capture(path)
    result, attribution = build(capture, **known)
    _put(result, report_tables(result), as_json, html, lambda: page.report_page(result, lanes(capture, attribution)))


@click.group()
def profile() -> None:
    """Where the time goes, stage by stage, and what to do about it."""


@profile.command()
@click.argument("capture", type=_CAPTURE)
@click.option("--frames", type=click.IntRange(min=1), help="Frames made, for a capture that does not say.")
@click.option("--audio-seconds", type=click.FloatRange(1e-3, 1e9), help="Audio made, for a capture that does not say.")
@_outputs
def report(capture: Path, as_json: bool, html: Path | None, force: bool, **known: Any) -> None:
    """Explain CAPTURE: a folder from torch_npu, msprof or torch's profiler, or one file of it."""
    _check_page(html, force, capture)
    _report(capture, as_json, html, **known)


@profile.command()
@click.argument("a", type=_CAPTURE)
@click.argument("b", type=_CAPTURE)
@_outputs
def diff(a: Path, b: Path, as_json: bool, html: Path | None, force: bool) -> None:
    """Compare two runs stage by stage. Each is a capture, or a saved `report --json`."""
    _check_page(html, force, a, b)
    result = compare(report_of(a), report_of(b))
    _put(result, diff_tables(result), as_json, html, lambda: page.diff_page(result))


@profile.command(cls=profile_record.Command)
@profile_record.options
@_outputs
def record(as_json: bool, html: Path | None, force: bool, **options: Any) -> None:
    """Record one short request, after a warm-up, and report on it.

    \b
    npu-tts profile record MODEL [TEXT]                    in this process
    npu-tts profile record --url URL --server-dir DIR      a running server
    npu-tts profile record -- COMMAND...                   anything, under msprof
    """
    _check_page(html, force, *options["words"], *options["command"], options["ref_audio"], options["lora"])
    captures = profile_record.record(**options)
    for capture in captures:
        click.echo(f"Recorded {capture}", err=True)
    if len(captures) == 1:
        _report(captures[0], as_json, html)
    elif as_json or html:
        raise InputError(f"{len(captures)} processes were recorded. Give one of them to `npu-tts profile report`.")
