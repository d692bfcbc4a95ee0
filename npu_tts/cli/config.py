"""The `npu-tts config` commands."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from npu_tts.cli.flags import force_flag
from npu_tts.config import document, hosts, models, omni, sglang
from npu_tts.config.findings import SEVERITIES, Finding
from npu_tts.config.resolution import FORMAT_VERSION, PROFILES, Resolution
from npu_tts.errors import InputError
from npu_tts.platform import chips, outputs, releases
from npu_tts.platform.hardware import parse_devices

_FILE = click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
_MODEL = click.option("--model", help="The model's folder or hub id. [default: the model that FILE names]")
_SGLANG = click.option(
    "--sglang-omni-version", help=f"Use this release of sglang-omni. [default: the installed one, or {sglang.RELEASE}]"
)
_OUTPUT = click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="The file to write. [default: stdout]"
)
_ENCODING = click.option("--encoding", help="The encoding of FILE, such as gbk. [default: UTF-8]")


def _about_the_host(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
        click.option(
            "--omni-version",
            help=f"The release of vLLM-Omni, from {releases.spell(releases.KNOWN)}. [default: the one installed]",
        ),
        click.option(
            "--free-memory", type=click.FloatRange(0, 4096), help="The free GiB on each device. [default: from npu-smi]"
        ),
        click.option(
            "--chip",
            help=f"A chip of the families {', '.join(chips.names())}, such as 910B3, or its name in torch-npu. 910B "
            "means a 910B3, and the first generation is Ascend910B. [default: this host's chip]",
        ),
    ):
        command = option(command)
    return command


@click.group()
def config() -> None:
    """Write, check and migrate serving configs. These commands need no card and no torch."""


def _read(file: Path, encoding: str | None) -> document.Section:
    return document.read(file, encoding, "Save it as UTF-8, or name its encoding, as in --encoding gbk.")


def _sglang_release(version: str | None) -> str:
    return version or releases.installed("sglang-omni") or sglang.RELEASE


def _tell(lines: list[str] | tuple[str, ...]) -> None:
    for line in lines:
        click.echo(f"Note: {line}", err=True)


def _print_json(content: dict[str, Any]) -> None:
    click.echo(json.dumps(content, indent=2, ensure_ascii=False, default=str))


def _deliver(
    resolution: Resolution, output: Path | None, force: bool, as_json: dict[str, Any] | None, *inputs: str | Path | None
) -> None:
    if output:
        outputs.guard(output, lambda old: old.read_bytes() == resolution.yaml.encode(), force, inputs)
        outputs.write_text(output, resolution.yaml)
    if as_json is not None:
        _print_json(resolution.as_json() | as_json)
    else:
        click.echo(output or resolution.yaml, nl=output is not None)


@config.command()
@click.argument("model")
@_about_the_host
@_SGLANG
@click.option("--profile", type=click.Choice(PROFILES), default="latency", show_default=True, help="What to tune for.")
@click.option("--devices", default="0", show_default=True, help="The devices to serve on, such as 0-7.")
@_OUTPUT
@force_flag
def resolve(
    model: str,
    chip: str | None,
    free_memory: float | None,
    omni_version: str | None,
    as_json: bool,
    sglang_omni_version: str | None,
    profile: str,
    devices: str,
    output: Path | None,
    force: bool,
) -> None:
    """Write the config for MODEL on these cards, with the reason for each choice."""
    if omni_version and sglang_omni_version:
        raise click.UsageError("Give --omni-version or --sglang-omni-version, not both.")
    assumed: list[str] = []
    hardware, numbers = hosts.find_hardware(chip, free_memory, assumed), parse_devices(devices)
    known = None if sglang_omni_version else models.find(model)
    if sglang_omni_version or (not known and not omni_version and sglang.serves(model)):
        resolution = sglang.resolve(model, hardware, _sglang_release(sglang_omni_version), profile, numbers)
    elif known:
        release = hosts.find_release(omni_version, assumed)
        resolution = omni.resolve(known, hardware, release, omni.Overrides(profile, numbers), served_as=model)
    else:
        raise InputError(
            f"{model} is not a model that npu-tts knows. Give a downloaded folder or one of: "
            f"{', '.join(each.hub_id for each in models.every_model())}. "
            "For sglang-omni's models, give --sglang-omni-version."
        )
    _tell([*assumed, *resolution.notes])
    _deliver(resolution, output, force, {"assumed": assumed} if as_json else None, model)


def _report(findings: list[Finding], err: bool = False) -> None:
    counts = {severity: sum(finding.severity == severity for finding in findings) for severity in SEVERITIES}
    summary = ", ".join(f"{count} {severity}{'s' * (count != 1)}" for severity, count in counts.items())
    click.echo("\n".join([*map(str, findings), summary]), err=err)


@config.command()
@_FILE
@_MODEL
@_about_the_host
@_SGLANG
@_ENCODING
def lint(
    file: Path,
    encoding: str | None,
    model: str | None,
    chip: str | None,
    free_memory: float | None,
    omni_version: str | None,
    as_json: bool,
    sglang_omni_version: str | None,
) -> None:
    """Check the config that FILE would put in effect. The exit status is 1 if it has an error."""
    assumed: list[str] = []
    content, hardware = _read(file, encoding), hosts.find_hardware(chip, free_memory, assumed)
    if sglang.is_config(content) or (sglang_omni_version and not omni_version):
        findings = sglang.lint(content, model, hardware, _sglang_release(sglang_omni_version))
    else:
        known = models.find(model) if model else None
        findings = omni.lint(content, known, hardware, hosts.find_release(omni_version, assumed))
    _tell(assumed)
    if as_json:
        _print_json({"version": FORMAT_VERSION, "assumed": assumed, "findings": [each.as_json() for each in findings]})
    else:
        _report(findings)
    sys.exit(int(any(finding.severity == "error" for finding in findings)))


@config.command()
@_FILE
@_MODEL
@_about_the_host
@_OUTPUT
@force_flag
@_ENCODING
def migrate(
    file: Path,
    encoding: str | None,
    model: str | None,
    chip: str | None,
    free_memory: float | None,
    omni_version: str | None,
    as_json: bool,
    output: Path | None,
    force: bool,
) -> None:
    """Turn a stage_args FILE into the schema of --deploy-config, and list what has no equivalent."""
    content = _read(file, encoding)
    assumed: list[str] = []
    hardware, release = hosts.find_hardware(chip, free_memory, assumed), hosts.find_release(omni_version, assumed)
    known = models.find(model) if model else None
    resolution, dropped, findings = omni.migrate(content, known, hardware, release, str(output or "the result"))
    extra = {"dropped": [item.as_json() for item in dropped], "findings": [each.as_json() for each in findings]}
    _deliver(resolution, output, force, {"assumed": assumed} | extra if as_json else None, file, model)
    _tell(assumed)
    if not as_json:
        click.echo("\n".join(map(str, dropped)), err=True)
        _report(findings, err=True)
