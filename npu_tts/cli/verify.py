"""`npu-tts verify`."""

import logging
from pathlib import Path
from typing import Any

import click

from npu_tts.bench.work import TEXTS
from npu_tts.errors import NpuTtsError
from npu_tts.platform.host import hide_unusable_torch_npu

logger = logging.getLogger(__name__)

_REQUEST = ("voice", "language", "instruct", "ref_audio", "ref_text")
_PLAN = ("frames", "speeches", "max_frames", "seed", "tolerance", "whisper")


def _share(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:  # click's own range lets NaN through
        raise click.BadParameter("It must be above 0 and below 1.")
    return value


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("-o", "--output", default="verify", type=click.Path(path_type=Path), help="A new folder for the results.")
@click.option("--json", "as_json", is_flag=True, help="Print the report in place of the table.")
@click.option("--whisper", help="Score word errors with this Whisper model: a folder, or an id on Hugging Face.")
@click.option("--frames", default=16, type=click.IntRange(1, 128), help="Teacher-forced frames of each row.")
@click.option("--speeches", default=len(TEXTS), type=click.IntRange(1, len(TEXTS)), help="Texts to time and keep.")
@click.option("--max-frames", type=click.IntRange(1), help="Cut whole speeches short, for a quick run.")
@click.option("--seed", default=0, help="Of the first request. Each later one takes the next.")
@click.option("--tolerance", type=float, callback=_share, help="Relative RMS error of steps. [default: by dtype]")
@click.option("--voice", help="As in speak, like the next four.")
@click.option("--language")
@click.option("--instruct")
@click.option("--ref-audio", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="[default: a hum]")
@click.option("--ref-text")
@click.option("--batch-size", default=8, help="Slots. Give what you serve with: every bucket up to it is checked.")
@click.option("--max-length", default=4096, help="Positions of a slot. Every KV bucket up to it is checked.")
@click.option("--chunk-frames", default=8, help="Frames between two waits for the device.")
@click.option("--flow-steps", type=int, help="As in speak, on both paths.")
@click.option("--lora", metavar="PATH", help="As in speak, on both paths.")
@click.option("--dtype", help="Of both paths. [default: the device's usual one]")
@click.option("--device", help="[default: the first of npu, cuda and cpu]")
@click.option("--graphs/--eager", default=True, help="This and the rest shape the fast path, to narrow a fault down.")
@click.option("--fused/--no-fused", default=True)
@click.option("--triton/--no-triton", default=True)
@click.option("--int8", is_flag=True)
@click.option("--nz/--no-nz", default=None)
def verify(model: str, output: Path, as_json: bool, **given: Any) -> None:
    """Check the fast path against plain PyTorch, on this machine. MODEL is as in speak.

    Writes paired WAVs and a report that is free of names and paths. Exits with 1 if a check fails.
    """
    hide_unusable_torch_npu()
    from npu_tts.bench import result
    from npu_tts.verify import run, text

    given = {name: value for name, value in given.items() if value is not None}
    settings, plan = ({name: given.pop(name) for name in names if name in given} for names in (_REQUEST, _PLAN))
    report = run.verify(
        model,
        output,
        run.VerifySettings(**plan, settings=settings, options=given),
        lambda entry, number, cases: logger.info("[%d/%d] %s", number, cases, text.line(entry)),
    )
    click.echo(result.dumps(report).rstrip() if as_json else text.summary(report))
    logger.info("The report is %s, beside the WAVs to listen to.", output / run.REPORT_FILE)
    if not report["passed"]:
        raise NpuTtsError("A check failed. Try --eager, --no-triton or --no-fused to find the part at fault.")
