"""`npu-tts doctor`."""

import json
import sys
from dataclasses import asdict

import click

from npu_tts.doctor import DEADLINE_SECONDS, Check, examine

FORMAT_VERSION = 1
_COLOURS = {"ok": "green", "note": "blue", "warning": "yellow", "error": "red"}


def show(checks: list[Check], err: bool = False) -> None:
    for check in checks:
        status = click.style(f"{check.status:<8}", fg=_COLOURS[check.status])
        click.echo(
            f"{status}{check.topic:<13}{check.message}" + (f"\n{'':21}{check.fix}" if check.fix else ""), err=err
        )


@click.command()
@click.argument("model", required=False)
@click.option("--model", "named", metavar="MODEL", help="The same as the argument.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600),
    default=DEADLINE_SECONDS,
    show_default=True,
    help="Seconds that importing torch or vLLM may take. 0 imports nothing.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def doctor(model: str | None, named: str | None, timeout: float, as_json: bool) -> None:
    """Check the cards, CANN, the packages, the environment and the files of MODEL. Exits with 1 on an error."""
    checks = examine(model or named, timeout)
    if as_json:
        click.echo(json.dumps({"version": FORMAT_VERSION, "checks": list(map(asdict, checks))}, indent=2))
    else:
        show(checks)
    sys.exit(int(any(check.status == "error" for check in checks)))
