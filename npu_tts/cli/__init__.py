"""The `npu-tts` command. Results go to stdout, progress and logs to stderr."""

import logging
import sys
from importlib import import_module

import click

from npu_tts import __version__
from npu_tts.errors import InputError, NpuTtsError

_COMMANDS = (
    *("serve", "speak", "config", "doctor", "verify", "profile", "bench", "estimate", "dry-run", "make-checkpoint"),
)


class _Commands(click.Group):
    """Each command is the function of its name in the file of its name, imported only when it is called."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("-", "_")
        return getattr(import_module(f"npu_tts.cli.{name}"), name) if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """click would cut each summary to one line."""
        commands = {name: command for name in _COMMANDS if (command := self.get_command(ctx, name))}
        with formatter.section("Commands"):
            formatter.write_dl([(name, command.get_short_help_str(limit=200)) for name, command in commands.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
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
