"""The `npu-tts` command. Results go to stdout, progress and logs to stderr."""

import logging
import sys

import click

from npu_tts import __version__
from npu_tts.cli.dry_run import dry_run
from npu_tts.cli.make_checkpoint import make_checkpoint
from npu_tts.cli.speak import speak
from npu_tts.errors import InputError, NpuTtsError


@click.group(commands=[speak, dry_run, make_checkpoint], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="npu-tts")
def cli() -> None:
    """Fast text-to-speech on Huawei Ascend NPUs."""


def main() -> None:
    """Exits with 0 when done, 1 on a failure, and 2 on bad usage or input."""
    logger = logging.getLogger("npu_tts")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        cli(prog_name="npu-tts")
    except (NpuTtsError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
