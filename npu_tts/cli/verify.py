"""`npu-tts verify`."""

import logging
from pathlib import Path
from typing import Any

import click

from npu_tts.bench.work import TEXTS
from npu_tts.cli import flags
from npu_tts.errors import NpuTtsError
from npu_tts.options import OPTIONS
from npu_tts.platform.host import hide_unusable_torch_npu

logger = logging.getLogger(__name__)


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
@click.option("--seed", default=0, help="The seed of the first request. Each later one takes the next.")
@click.option("--tolerance", type=float, callback=_share, help="Relative RMS error of steps. [default: by dtype]")
@flags.voice_flags
@flags.start_flags()
def verify(model: str, output: Path, as_json: bool, **given: Any) -> None:
    """Check the fast path against plain PyTorch, on this machine. MODEL is as in speak.

    Give the start-up options that you serve with: every batch size and length up to them is checked. A model that
    needs a clip gets a made-up one by default. It writes pairs of WAV files, and a report that holds no names or paths.
    It exits with 1 if a check fails.
    """
    hide_unusable_torch_npu()
    from npu_tts.bench import result
    from npu_tts.verify import run, text

    settings, options = flags.take(given, flags.VOICE), flags.take(given, OPTIONS)
    report = run.verify(
        model,
        output,
        run.VerifySettings(**flags.take(given, [*given]), settings=settings, options=options),
        lambda entry, number, cases: logger.info("[%d/%d] %s", number, cases, text.line(entry)),
    )
    click.echo(result.dumps(report).rstrip() if as_json else text.summary(report))
    logger.info("The report is %s, and the WAV files are beside it.", output / run.REPORT_FILE)
    if not report["passed"]:
        raise NpuTtsError("A check failed. Try --eager, --no-triton or --no-fused to find the part at fault.")
