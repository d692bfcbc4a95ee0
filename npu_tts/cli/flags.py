"""The flags that several commands share. Those for the engine are made from the fields of `Options`."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from npu_tts.options import OPTIONS, Options
from npu_tts.platform.outputs import FORCE_HELP

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_VOICE = {
    "voice": "A preset voice. By default it is the checkpoint's first.",
    "language": "A name or a code, such as Chinese or zh-CN. By default the model finds it by itself.",
    "instruct": "How to speak, or a description of the voice to design.",
    "ref_audio": "A clip of the voice to clone, or its saved encoding.",
    "ref_text": "What the clip says. Without it, only the voice is cloned.",
}
VOICE = tuple(_VOICE)


def _all(decorators: Iterable[Callable[[F], F]]) -> Callable[[F], F]:
    listed = [*decorators]

    def decorate(command: F) -> F:
        for decorator in reversed(listed):
            command = decorator(command)
        return command

    return decorate


def flag_of(name: str) -> str:
    """The flag of a parameter of the running command, as the user would type it."""
    parameter = next(each for each in click.get_current_context().command.params if each.name == name)
    return "/".join([parameter.opts[0], *parameter.secondary_opts])


def typed(names: Iterable[str]) -> list[str]:
    """Those of `names` that were given on the command line."""
    source = click.get_current_context().get_parameter_source
    return [name for name in names if source(name) is ParameterSource.COMMANDLINE]


def take(values: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Removes `names` from a command's `values`, and returns those that have a value."""
    return {name: value for name in names if (value := values.pop(name, None)) not in (None, ())}


def _start_flag(name: str, default: int | str | None) -> Callable[[F], F]:
    option, dashed = OPTIONS[name], name.replace("_", "-")
    shown = getattr(Options, name) if default is None else default
    flag = option.flag or (f"--{dashed}/--no-{dashed}" if option.kind is bool else f"--{dashed}")
    if isinstance(shown, bool):
        shown = flag.split("/")[not shown]
    notes = [f"default: {shown}"] * (shown not in (None, ())) + [f"variable: {option.variable}"] * bool(option.variable)
    return click.option(
        flag,
        name,
        type=int if option.kind is int or isinstance(option.kind, range) else None,
        multiple=option.kind is tuple,
        metavar="PATH" if option.kind in (Path, tuple) else None,
        default=default if isinstance(default, int) else None,  # None leaves it to the variable, then to `Options`
        show_default=False,
        help=option.help + f"  [{'; '.join(notes)}]" * bool(notes),
    )


def start_flags(names: Iterable[str] = OPTIONS, defaults: Mapping[str, int | str] | None = None) -> Callable[[F], F]:
    """`defaults` are the command's own. A text describes a default that the command works out by itself."""
    return _all(_start_flag(name, (defaults or {}).get(name)) for name in names)


def voice_flags(command: F) -> F:
    return _all(
        click.option(f"--{name.replace('_', '-')}", type=FILE if name == "ref_audio" else None, help=help)
        for name, help in _VOICE.items()
    )(command)


def encoding_flag(command: F) -> F:
    help = "The encoding of the text that is read, such as gbk, if it has no byte order mark.  [default: UTF-8]"
    return click.option("--encoding", help=help)(command)


def force_flag(command: F) -> F:
    return click.option("--force", is_flag=True, help=FORCE_HELP)(command)


def api_key_flag(command: F) -> F:
    return click.option("--api-key", envvar="VLLM_API_KEY", show_envvar=True, help="The key of the server at --url.")(
        command
    )
