"""`npu-tts dry-run`."""

import sys
from pathlib import Path

import click

from npu_tts.dryrun import budget, faults, launcher
from npu_tts.platform.chips import parse_chip
from npu_tts.platform.outputs import FORCE_HELP


@click.command("dry-run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--chip", default="910B3", show_default=True, help="The chip to stand in for: 910B1-910B4, A3, 950 or 310P."
)
@click.option("--report", type=click.Path(dir_okay=False, path_type=Path), help="Keep the full report here, as JSON.")
@click.option("--force", is_flag=True, help=FORCE_HELP)
@click.option(
    "--step",
    multiple=True,
    metavar="NAME",
    help="Count each call of a function, Class.method or module class as a step, like npu_tts.stage. Repeatable.",
)
@click.option(
    "--max-launches",
    multiple=True,
    metavar="[STEP=]N",
    help="Fail above N host launches: in all, or in any one call of STEP. Repeatable.",
)
@click.option(
    "--cuda/--no-cuda",
    default=None,
    help="Switch on torch-npu's transfer_to_npu, or never. By default it is on for a program that says cuda.",
)
@click.option(
    "--fault",
    multiple=True,
    metavar="KIND[:PLACE][@SIZE]",
    help=f"Make the stand-in fail, as in wrong:npu_swiglu. Repeatable. Kinds: {', '.join(faults.KINDS)}.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def dry_run(
    chip: str,
    report: Path | None,
    force: bool,
    step: tuple[str, ...],
    max_launches: tuple[str, ...],
    cuda: bool | None,
    fault: tuple[str, ...],
    command: tuple[str, ...],
) -> None:
    """Run COMMAND on the real torch-npu, with no card. Values come from the CPU; launches and syncs are counted.

    It reports what would fail or be slow on a card, by file and line. The exit status is the command's own, or 1 if
    that is 0 and a budget is not met.
    """
    budgets = [budget.parse(text) for text in max_launches]
    status, totals = launcher.run(
        command, parse_chip(chip), report, fault, steps=step, budgets=budgets, cuda=cuda, force=force
    )
    click.echo(totals.summary(status), err=True)
    sys.exit(status or (0 if totals.within_budget else 1))
