"""`npu-tts dry-run`."""

import sys
from pathlib import Path

import click

from npu_tts.dryrun import budget, faults, launcher
from npu_tts.platform.chips import SHORT_NAMES, parse_chip
from npu_tts.platform.outputs import FORCE_HELP


@click.command("dry-run", context_settings={"allow_interspersed_args": False})
@click.option("--chip", default="910B3", show_default=True, help=f"The chip to simulate: {SHORT_NAMES}.")
@click.option(
    "--report", type=click.Path(dir_okay=False, path_type=Path), help="Write the full report to this file, as JSON."
)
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
    help="Fail if the command, or any one call of STEP, makes more than N host launches. Repeatable.",
)
@click.option(
    "--cuda/--no-cuda",
    default=None,
    help="Switch torch-npu's transfer_to_npu on or off. By default it is on if the program asks for cuda.",
)
@click.option(
    "--fault",
    multiple=True,
    metavar="KIND[:PLACE][@SIZE]",
    help=f"Inject a fault, such as wrong:npu_swiglu. Repeatable. Kinds: {', '.join(faults.KINDS)}.",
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
    """Run a command on torch-npu without a card.

    The real torch-npu runs each operator, and the values come from the CPU. The report counts launches and syncs, and
    lists by file and line what would fail or be slow on a card. The exit status is that of COMMAND. If that is 0 and
    a budget is not met, it is 1.
    """
    budgets = [budget.parse(text) for text in max_launches]
    status, totals = launcher.run(
        command, parse_chip(chip), report, fault, steps=step, budgets=budgets, cuda=cuda, force=force
    )
    click.echo(totals.summary(status), err=True)
    sys.exit(status or (0 if totals.within_budget else 1))
