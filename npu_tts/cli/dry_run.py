"""`npu-tts dry-run`."""

import sys
from pathlib import Path

import click

from npu_tts.dryrun import faults, launcher
from npu_tts.platform.chips import parse_chip


@click.command("dry-run", context_settings={"allow_interspersed_args": False})
@click.option("--chip", default="910B3", show_default=True, help="The chip to stand in for: 910B1-910B4, A3 or 310P.")
@click.option("--report", type=click.Path(dir_okay=False, path_type=Path), help="Keep the totals here, as JSON.")
@click.option(
    "--fault",
    multiple=True,
    metavar="KIND[:PLACE][@SIZE]",
    help=f"Make the stand-in fail, as in wrong:npu_swiglu. Repeatable. Kinds: {', '.join(faults.KINDS)}.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def dry_run(chip: str, report: Path | None, fault: tuple[str, ...], command: tuple[str, ...]) -> None:
    """Run COMMAND on the real torch-npu, with no card. Values come from the CPU; launches and syncs are counted.

    The exit status is the command's own.
    """
    status, totals = launcher.run(command, parse_chip(chip), report, fault)
    click.echo(totals.summary(), err=True)
    sys.exit(status)
