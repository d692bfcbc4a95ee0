"""The options of `npu-tts profile record`, and which of its three ways they ask for."""

import base64
import mimetypes
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from npu_tts.cli import flags
from npu_tts.options import OPTIONS
from npu_tts.platform.host import hide_unusable_torch_npu
from npu_tts.profiler.recorders import msprof, new_folder

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs all the way back home before the rain begins."
_REQUEST = (*flags.VOICE, "seed", "max_frames")
_TAKES = {
    "a MODEL": ("warmup", *_REQUEST, *OPTIONS),
    "--url": ("url", "server_dir", "stage", "api_key", "warmup", *_REQUEST),
    "a command": ("delay", "duration"),
}
_SERVER_FIELDS = {"instruct": "instructions", "max_frames": "max_new_tokens"}
_FROM_ONE = click.IntRange(min=1)
_OPTIONS = (
    click.argument("words", nargs=-1, metavar="[MODEL] [TEXT] [-- COMMAND...]"),
    click.option("-o", "--output", type=click.Path(path_type=Path), help="A new folder. [default: profile-DATE-TIME]"),
    click.option(
        "--max-frames", "--frames", type=click.IntRange(1, 2000), default=31, show_default=True, help="To record."
    ),
    click.option("--warmup", type=click.IntRange(min=0), default=1, show_default=True, help="Requests to run first."),
    flags.voice_flags,
    click.option("--seed", type=int, default=0, show_default=True),
    flags.start_flags(defaults={"batch_size": 1}),
    click.option("--url", help="A vLLM-Omni server whose stage has a profiler_config."),
    click.option(
        "--server-dir", type=click.Path(file_okay=False, path_type=Path), help="Its torch_profiler_dir, from here."
    ),
    click.option("--stage", type=click.IntRange(min=0), default=0, show_default=True, help="The server's stage."),
    flags.api_key_flag,
    click.option("--delay", type=_FROM_ONE, help="Under msprof: seconds of start-up and warm-up to skip."),
    click.option(
        "--duration", type=_FROM_ONE, help="Under msprof: seconds to record. [default: 5 with --delay, or all]"
    ),
)


def options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class Command(click.Command):
    """click drops the `--`, which here tells a command from a model."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["command"] = args[cut + 1 :]
        return rest


def _way(words: tuple[str, ...], command: list[str], given: dict[str, Any]) -> str:
    way = "a command" if command else "--url" if given["url"] else "a MODEL"
    if len(words) not in {"a command": (0,), "--url": (0, 1), "a MODEL": (1, 2)}[way]:
        raise click.UsageError("Give MODEL [TEXT], or --url URL [TEXT], or -- COMMAND. Quote a text that has spaces.")
    if unused := flags.typed(name for name in given if name not in _TAKES[way]):
        raise click.UsageError(f"{flags.flag_of(unused[0])} does nothing with {way}. docs/profiling.md says what does.")
    if way == "--url" and not (given["server_dir"] and given["server_dir"].is_dir()):
        raise click.UsageError("--url needs --server-dir: the stage's torch_profiler_dir, as this host sees it.")
    return way


def _from_server(text: str, output: Path, settings: dict[str, Any], given: dict[str, Any]) -> list[Path]:
    from npu_tts.profiler.recorders import server

    request = {"input": text} | {_SERVER_FIELDS.get(name, name): value for name, value in settings.items()}
    if clip := settings.get("ref_audio"):
        kind = mimetypes.guess_type(clip)[0] or "audio/wav"
        request["ref_audio"] = f"data:{kind};base64,{base64.b64encode(clip.read_bytes()).decode()}"
    target = server.Server(given["url"], given["api_key"])
    return server.record(target, request, given["stage"], given["server_dir"], output, given["warmup"])


def record(words: tuple[str, ...], command: list[str], output: Path | None, **given: Any) -> list[Path]:
    """The captures that were made."""
    way = _way(words, command, given)
    output = new_folder(output or Path(time.strftime("profile-%Y%m%d-%H%M%S")))
    settings = {name: given[name] for name in _REQUEST if given[name] is not None}
    try:
        if way == "a command":
            return msprof.record(command, output, given["delay"], given["duration"] or (given["delay"] and 5))
        if way == "--url":
            return _from_server((*words, TEXT)[0], output, settings, given)
        hide_unusable_torch_npu()
        from npu_tts.cli.profile_model import record_model

        engine = flags.take(given, OPTIONS)
        return [record_model(words[0], (*words, TEXT)[1], settings, engine, output, given["warmup"])]
    finally:
        with suppress(OSError):  # only a failure leaves it empty
            output.rmdir()
