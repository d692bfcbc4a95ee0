"""`npu-tts serve`."""

import signal
import sys
from dataclasses import replace
from typing import Any

import click

from npu_tts.cli import flags
from npu_tts.config.omni import Overrides
from npu_tts.config.resolution import PROFILES
from npu_tts.options import OPTIONS
from npu_tts.platform.hardware import parse_devices
from npu_tts.supervisor import Deadlines, supervise

_SECONDS = click.FloatRange(0, min_open=True)
# vLLM has --dtype itself, and --devices takes the place of --device.
_OPTIONS = [name for name in OPTIONS if name not in ("device", "dtype")]
_BY_PROFILE = dict.fromkeys(("batch_size", "max_length", "chunk_frames"), "set by the profile")


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"], "show_default": True})
@click.argument("model")
@click.argument("args", metavar="[VLLM ARGS]...", nargs=-1, type=click.UNPROCESSED)
@click.option("--profile", type=click.Choice(PROFILES), help="[default: NPU_TTS_PROFILE, or latency]")
@click.option("--devices", help="The devices to use, such as 0-7. [default: NPU_TTS_DEVICES, or 0]")
@flags.start_flags(_OPTIONS, _BY_PROFILE)
@click.option("--start-timeout", type=_SECONDS, default=Deadlines.start, help="Seconds for the server to start.")
@click.option("--canary-timeout", type=_SECONDS, default=Deadlines.canary, help="Seconds for each test request.")
@click.option("--no-preflight", is_flag=True, help="Skip doctor and lint. The plugin still checks the config.")
@click.option("--no-fallback", is_flag=True, help="After a failure, do not try the safe profile.")
def serve(
    model: str,
    args: tuple[str, ...],
    profile: str | None,
    devices: str | None,
    start_timeout: float,
    canary_timeout: float,
    no_preflight: bool,
    no_fallback: bool,
    **options: Any,
) -> None:
    """Check the host, run `vllm serve MODEL --omni`, and print "ready" once it has returned real audio.

    It listens on 127.0.0.1 unless --host is given.
    """
    if model.startswith("-"):
        raise click.UsageError("Give MODEL before vLLM's arguments.")
    # Linux gives a container's first process no signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    overrides = Overrides.of_environment()
    if profile:
        overrides = replace(overrides, profile=profile, explicit_profile=True)
    if devices:
        overrides = replace(overrides, devices=parse_devices(devices))
    status = supervise(
        model,
        [arg for arg in args if arg != "--omni"],
        overrides,
        Deadlines(start_timeout, canary_timeout),
        lambda where: click.echo(f"ready: {where}"),
        checks=not no_preflight,
        fallback=not no_fallback,
        options=flags.take(options, _OPTIONS),
    )
    sys.exit(status)
