"""`npu-tts profile`. Only recording a model imports torch."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from npu_tts.cli import flags
from npu_tts.errors import InputError
from npu_tts.options import OPTIONS
from npu_tts.platform import outputs
from npu_tts.platform.chips import parse_chip
from npu_tts.platform.host import hide_unusable_torch_npu
from npu_tts.profiler import page
from npu_tts.profiler.diff import compare, report_of
from npu_tts.profiler.page.lanes import lanes
from npu_tts.profiler.readers import read_capture
from npu_tts.profiler.recorders import msprof
from npu_tts.profiler.report import Report, build
from npu_tts.profiler.tables import Table, diff_tables, print_tables, printable, report_tables

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs all the way back home before the rain begins."
_CAPTURE = click.Path(exists=True, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)
_POSITIVE = click.IntRange(min=1)
_REQUEST = (*flags.VOICE, "seed", "max_frames")
_MODES = {  # for each way to record: how many arguments it takes, and which flags
    "a MODEL": ((1, 2), ("warmup", *_REQUEST, *OPTIONS)),
    "--url": ((0, 1), ("url", "server_dir", "stage", "api_key", "warmup", *_REQUEST)),
    "a command": ((0,), ("delay", "duration")),
}


def _check_page(html: Path | None, force: bool, *inputs: str | Path | None) -> None:
    """Checks the path before minutes of work. An earlier page may be replaced, since its capture can give it again."""
    if html:
        outputs.guard(html, partial(outputs.holds, "<title>npu-tts profile"), force, inputs)


def _outputs(command: Callable[..., None]) -> Callable[..., None]:
    path = click.Path(dir_okay=False, path_type=Path)
    html = click.option("--html", type=path, help="Also write a self-contained HTML page here.")
    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
    return as_json(html(flags.force_flag(command)))


def _show(result: Report, tables: list[Table], as_json: bool, html: Path | None, draw: Callable[[], str]) -> None:
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        print_tables(tables)
    for warning in result["warnings"]:
        click.echo(f"Warning: {printable(warning)}", err=True)
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
        outputs.write_text(html, draw())
        click.echo(f"Wrote {html}", err=True)


def _report(path: Path, as_json: bool, html: Path | None, **known: Any) -> None:
    capture = read_capture(path)
    result, attribution = build(capture, **known)
    _show(result, report_tables(result), as_json, html, lambda: page.report_page(result, lanes(capture, attribution)))


@click.group()
def profile() -> None:
    """Show where the time goes, stage by stage, and what to change."""


@profile.command()
@click.argument("capture", type=_CAPTURE)
@click.option("--frames", type=_POSITIVE, help="The frames made, if the capture does not say.")
@click.option("--audio-seconds", type=click.FloatRange(1e-3, 1e9), help="The audio made, if the capture does not say.")
@click.option("--chip", help="The chip, for the estimates, if the capture does not say.  [default: 910B3]")
@_outputs
def report(capture: Path, as_json: bool, html: Path | None, force: bool, chip: str | None, **known: Any) -> None:
    """Report on CAPTURE: a folder from torch_npu, msprof or torch's profiler, or one of its files."""
    _check_page(html, force, capture)
    _report(capture, as_json, html, chip=chip and parse_chip(chip).soc, **known)


@profile.command()
@click.argument("a", type=_CAPTURE)
@click.argument("b", type=_CAPTURE)
@_outputs
def diff(a: Path, b: Path, as_json: bool, html: Path | None, force: bool) -> None:
    """Compare two runs stage by stage. Each is a capture, or a saved `report --json`."""
    _check_page(html, force, a, b)
    result = compare(report_of(a), report_of(b))
    _show(result, diff_tables(result), as_json, html, lambda: page.diff_page(result))


class _Record(click.Command):
    """Keeps the words after `--` apart, because they are a command to run and not a model. click would mix them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["command"] = args[cut + 1 :]
        return rest


@profile.command(cls=_Record, context_settings={"show_default": True})
@click.argument("words", nargs=-1, metavar="[MODEL] [TEXT] [-- COMMAND...]")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A new folder.  [default: profile-DATE-TIME]")
@click.option("--max-frames", "--frames", type=click.IntRange(1, 2000), default=31, help="The most frames to record.")
@click.option("--warmup", type=click.IntRange(min=0), default=1, help="How many requests to run first.")
@flags.voice_flags
@click.option("--seed", type=int, default=0, help="The seed of the request.")
@flags.start_flags(defaults={"batch_size": 1})
@click.option("--url", help="A vLLM-Omni server whose stage has a profiler_config.")
@click.option("--server-dir", type=_FOLDER, help="The stage's torch_profiler_dir, as this host sees it.")
@click.option("--stage", type=click.IntRange(min=0), default=0, help="The server's stage to record.")
@flags.api_key_flag
@click.option("--delay", type=_POSITIVE, help="For a command: the seconds of start-up and warm-up to skip.")
@click.option("--duration", type=_POSITIVE, help="For a command: seconds to record.  [default: 5 with --delay, or all]")
@_outputs
def record(
    words: tuple[str, ...],
    command: list[str],
    output: Path | None,
    as_json: bool,
    html: Path | None,
    force: bool,
    **given: Any,
) -> None:
    """Record one short request, after a warm-up, and report on it.

    \b
    npu-tts profile record MODEL [TEXT]                    in this process
    npu-tts profile record --url URL --server-dir DIR      a running server
    npu-tts profile record -- COMMAND...                   any command, under msprof
    """
    _check_page(html, force, *words, *command, given["ref_audio"], given["lora"])
    _check_usage("a command" if command else "--url" if given["url"] else "a MODEL", words, given)
    output = output or Path(time.strftime("profile-%Y%m%d-%H%M%S"))
    outputs.require_empty(output)
    output.mkdir(parents=True, exist_ok=True)
    try:
        captures = _record(words, command, output.absolute(), given)
    finally:
        with suppress(OSError):  # the folder is empty only after a failure
            output.rmdir()
    for capture in captures:
        click.echo(f"Recorded {capture}", err=True)
    if len(captures) == 1:
        _report(captures[0], as_json, html)
    elif as_json or html:
        raise InputError(f"{len(captures)} processes were recorded. Give one of them to `npu-tts profile report`.")


def _check_usage(mode: str, words: tuple[str, ...], given: dict[str, Any]) -> None:
    counts, names = _MODES[mode]
    if len(words) not in counts:
        raise click.UsageError("Give MODEL [TEXT], or --url URL [TEXT], or -- COMMAND. Quote a text that has spaces.")
    if unused := flags.typed(name for name in given if name not in names):
        raise click.UsageError(f"{flags.flag_of(unused[0])} does nothing with {mode}. See docs/profiling.md.")
    if mode == "--url" and not (given["server_dir"] and given["server_dir"].is_dir()):
        raise click.UsageError("--url needs --server-dir: the stage's torch_profiler_dir, as this host sees it.")


def _record(words: tuple[str, ...], command: list[str], output: Path, given: dict[str, Any]) -> list[Path]:
    if command:
        return msprof.record(command, output, given["delay"], given["duration"] or (given["delay"] and 5))
    settings = flags.take(given, _REQUEST)
    if given["url"]:
        from npu_tts.platform.speech_client import api_fields
        from npu_tts.profiler.recorders import server

        client, body = (
            server.connect(given["url"], given["api_key"]),
            {"input": (*words, TEXT)[0]} | api_fields(settings),
        )
        return server.record(client, body, given["stage"], given["server_dir"], output, given["warmup"])
    hide_unusable_torch_npu()
    from npu_tts.cli.profile_model import record_model

    return [record_model(words[0], (*words, TEXT)[1], settings, flags.take(given, OPTIONS), output, given["warmup"])]
