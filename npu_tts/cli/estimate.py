"""`npu-tts estimate`."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

import click

from npu_tts.bench import plot as bench_plot
from npu_tts.bench import result as bench_result
from npu_tts.bench.sweep import SweepSettings
from npu_tts.cli import flags, load_flags
from npu_tts.errors import NpuTtsError
from npu_tts.estimate import plot, result, run, text
from npu_tts.estimate.spec import EstimateSpec
from npu_tts.options import OPTIONS, Options
from npu_tts.platform import outputs
from npu_tts.platform.chips import SHORT_NAMES, parse_chip

logger = logging.getLogger(__name__)

_OPTIONS = [name for name in OPTIONS if name != "device"]


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--chip", default="910B3", help=f"One of: {SHORT_NAMES}.")
@click.option("--streams", type=load_flags.STREAMS, default=1, help="Describe a frame with this many streams.")
@click.option("--callers", type=click.IntRange(1, 10**9), help="Also give the cards for this many calls at once.")
@click.option("--talk-ratio", default=1.0, callback=load_flags.ratio, help="The share of a call that is our speech.")
@load_flags.limit_flags
@flags.start_flags(_OPTIONS, defaults={"batch_size": "that of a server"})
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@load_flags.plot_flag
@flags.force_flag
def estimate(model: str, chip: str, picture: Path | None, as_json: bool, force: bool, **values: Any) -> None:
    """Estimate a model's speed on a chip, and the cards for a number of callers. It needs no card and no weights.

    MODEL is a release's name, a hub id, or a folder with the model's config.
    """
    if flags.typed(["talk_ratio"]) and not values["callers"]:
        raise click.UsageError("--talk-ratio needs --callers.")
    request, options = outputs.stamp(model, chip, values), flags.take(values, _OPTIONS)
    Options.of(**options)  # this refuses a bad value at once
    limits = SweepSettings(max_first_packet_s=values["max_first_packet"] / 1000, max_gap_s=values["max_gap"] / 1000)
    spec = EstimateSpec(model, parse_chip(chip).soc, options, limits, values["streams"])
    if picture:
        bench_result.check_writable(picture)
        bench_plot.check(picture)
        outputs.guard(picture, partial(outputs.holds, request), force, ())
    logger.info("Running the engine against the cost model's clock. This takes up to two minutes.")
    found = run.estimate(spec)
    if values["callers"]:
        found = result.with_cards(found, values["callers"], values["talk_ratio"])
    click.echo(json.dumps(found, indent=1) if as_json else text.render(found))
    if picture:
        plot.save(found, picture, request)
    if not found["streams"]["mid"]:
        raise NpuTtsError(text.unmet(found))
