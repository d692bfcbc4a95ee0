"""The `npu-tts doctor` command."""

import json
import sys
from dataclasses import asdict

import click

from npu_tts.doctor import DEADLINE_SECONDS, examine

FORMAT_VERSION = 1
_COLOURS = {"ok": "green", "note": "blue", "warning": "yellow", "error": "red"}


@click.command()
@click.argument("model", required=False)
@click.option("--model", "named", metavar="MODEL", help="Another way to give the MODEL argument.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600),
    default=DEADLINE_SECONDS,
    show_default=True,
    help="The seconds that an import of torch or vLLM may take. With 0, nothing is imported.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def doctor(model: str | None, named: str | None, timeout: float, as_json: bool) -> None:
    """Check the cards, CANN, the packages, the environment and the files of MODEL.

    The exit status is 1 if there is an error.
    """
    checks = examine(model or named, timeout)
    if as_json:
        click.echo(json.dumps({"version": FORMAT_VERSION, "checks": list(map(asdict, checks))}, indent=2))
    else:
        for check in checks:
            click.echo(click.style(check.status, fg=_COLOURS[check.status]) + str(check).removeprefix(check.status))
    sys.exit(int(any(check.status == "error" for check in checks)))
