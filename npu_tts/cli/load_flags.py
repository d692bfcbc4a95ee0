"""The flags that `bench` and `estimate` share."""

from pathlib import Path

import click

from npu_tts.bench.sweep import MAX_STREAMS, SweepSettings
from npu_tts.cli.flags import F

OUTPUT = click.Path(dir_okay=False, path_type=Path)
STREAMS: click.ParamType = click.IntRange(1, MAX_STREAMS)


def positive(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1e7:  # click's own range lets NaN through
        raise click.BadParameter("It must be above 0 and at most 10,000,000.")
    return value


def ratio(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0.001 <= value <= 1:
        raise click.BadParameter("It must be from 0.001 to 1, such as 0.4 for 40%.")
    return value


def limit_flags(command: F) -> F:
    for flag, seconds in (("gap", SweepSettings.max_gap_s), ("first-packet", SweepSettings.max_first_packet_s)):
        help = "The limit for its p95, in ms."
        command = click.option(f"--max-{flag}", default=1000 * seconds, callback=positive, help=help)(command)
    return command


def plot_flag(command: F) -> F:
    return click.option("--plot", "picture", type=OUTPUT, help="Draw the result: a .png, .svg or .pdf file.")(command)
