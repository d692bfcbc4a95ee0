"""`npu-tts serve`."""

import sys
from dataclasses import replace
from pathlib import Path

import click

from npu_tts.config.omni import Overrides
from npu_tts.config.resolution import PROFILES
from npu_tts.platform.hardware import parse_devices
from npu_tts.supervisor import Deadlines, supervise

_SECONDS = click.FloatRange(0, min_open=True)


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("model")
@click.argument("args", metavar="[VLLM ARGS]...", nargs=-1, type=click.UNPROCESSED)
@click.option("--profile", type=click.Choice(PROFILES), help="[default: NPU_TTS_PROFILE, or latency]")
@click.option("--devices", help="The devices to spread over, such as 0-7. [default: NPU_TTS_DEVICES, or 0]")
@click.option("--lora", type=click.Path(exists=True, path_type=Path), help="A LoRA adapter, to merge at load.")
@click.option("--start-timeout", type=_SECONDS, default=Deadlines.start, show_default=True, help="Seconds to start.")
@click.option("--canary-timeout", type=_SECONDS, default=Deadlines.canary, show_default=True, help="For each request.")
@click.option("--no-preflight", is_flag=True, help="Skip doctor and lint. The plugin still checks the config.")
@click.option("--no-fallback", is_flag=True, help="Fail, and do not try the safe profile.")
def serve(
    model: str,
    args: tuple[str, ...],
    profile: str | None,
    devices: str | None,
    lora: Path | None,
    start_timeout: float,
    canary_timeout: float,
    no_preflight: bool,
    no_fallback: bool,
) -> None:
    """Run `vllm serve MODEL --omni` after a preflight, and print "ready" once it has returned real audio.

    It listens on 127.0.0.1 unless --host is given.
    """
    if model.startswith("-"):
        raise click.UsageError("Give MODEL before vLLM's arguments.")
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
        lora=lora,
    )
    sys.exit(status)
