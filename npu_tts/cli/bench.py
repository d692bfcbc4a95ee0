"""`npu-tts bench`."""

import gc
import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from npu_tts.bench import plot, result, sweep, text
from npu_tts.bench.traces import Json
from npu_tts.bench.work import TEXTS, Backend, Workload, texts_for
from npu_tts.cli import flags
from npu_tts.cli.load_flags import OUTPUT, STREAMS, limit_flags, plot_flag, positive, ratio
from npu_tts.errors import InputError, SynthesisError
from npu_tts.estimate import comparison
from npu_tts.options import OPTIONS
from npu_tts.platform import outputs
from npu_tts.platform.host import hide_unusable_torch_npu

logger = logging.getLogger(__name__)

_MOST = sweep.SweepSettings.max_streams
_REQUEST = (*flags.VOICE, "max_frames")
_ENGINE = (*OPTIONS, "baseline")
_SERVER = ("api_key", "body", "timeout")

Runs = Iterator[tuple[str, Workload, Json]]


def _concurrency(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[int, ...]:
    return () if value is None else tuple(sorted({STREAMS.convert(n, param, ctx) for n in value.split(",")}))


def _json_object(ctx: click.Context, param: click.Parameter, value: str | None) -> Json:
    try:
        body = json.loads(value or "{}")
        json.dumps(body, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"It is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise click.BadParameter("""It must be a JSON object, such as '{"speed": 1.0}'.""")
    return body


@click.command(context_settings={"show_default": True})
@click.argument("model", required=False)
@click.option("--url", help="Measure this server. MODEL is then the name that it serves, and may be left out.")
@click.option("-c", "--concurrency", callback=_concurrency, help="Stream counts, such as 1,4,16.  [default: search]")
@click.option("--max-streams", type=STREAMS, help=f"Where the search stops.  [default: {_MOST}]")
@click.option("--requests", type=click.IntRange(1), help="Measured per load.  [default: 4 per stream, at least 16]")
@click.option("--warmup", type=click.IntRange(0), default=1, help="Unmeasured requests per stream, before each load.")
@click.option("--arrival-rate", type=float, callback=positive, help="Requests a second, which come at random times.")
@click.option("--talk-ratio", type=float, callback=ratio, help="Each stream is a call, with this share of our speech.")
@limit_flags
@click.option("--input-file", type=flags.FILE, help="A file with one text per line.  [default: eight built-in texts]")
@flags.encoding_flag
@flags.voice_flags
@click.option("--max-frames", type=click.IntRange(1), help="Stop each request after this many frames.")
@click.option("--seed", type=int, help="The seed of each load's first request.  [default: 0; none for a server]")
@click.option("--baseline", is_flag=True, help="Also measure without graphs and fused operators.")
@flags.start_flags(defaults={"batch_size": "the most streams", "max_length": 1024})
@click.option(
    "--estimate/--no-estimate",
    default=None,
    help="Put the cost model's estimate beside each measurement.  [default: on an Ascend card]",
)
@flags.api_key_flag
@click.option("--body", callback=_json_object, help="For --url: further fields of each request, as a JSON object.")
@click.option("--timeout", default=120.0, callback=positive, help="For --url: seconds to wait for any packet.")
@click.option("--label", help="A note to keep with the result.")
@click.option("-o", "--output", type=OUTPUT, help="Write the result here as JSON, after each load.")
@click.option("--json", "as_json", is_flag=True, help="Print that JSON instead of the table.")
@plot_flag
@flags.force_flag
def bench(
    model: str | None,
    url: str | None,
    output: Path | None,
    picture: Path | None,
    as_json: bool,
    force: bool,
    **options: Any,
) -> None:
    """Measure RTF, first packet, playback gaps and throughput, and find how many streams stay real time.

    MODEL is a hub id, a folder or a model file, for the embedded engine.
    """
    _check_usage(model, url, options)
    request = outputs.stamp(model, url, options | {"api_key": None})
    _check_outputs(output, picture, inputs=(options["input_file"], options["ref_audio"]))
    for path in filter(None, (output, picture)):
        read = model, f"{model}.json", *(options[name] for name in ("input_file", "ref_audio", "lora"))
        outputs.guard(path, partial(outputs.holds, request), force, read)
    hide_unusable_torch_npu()
    work = _work(options, embedded=url is None)
    loads = _sweep_settings(options)
    found: Json = result.begin(work, loads, options["label"]) | {"request": request}
    runs = _embedded(str(model), work, loads, options) if url is None else _served(url, model, work, loads, options)
    try:
        for name, done, run in runs:
            found["work"]["texts"], found["runs"][name] = done.texts, run
            if output:
                result.write(found, output)
        found["complete"] = True
        if options["estimate"] is not False:
            comparison.add(found, loads, flags.take(dict(options), OPTIONS), model, asked=bool(options["estimate"]))
    finally:
        if found["runs"]:
            click.echo(result.dumps(found) if as_json else text.render(found) + comparison.render(found))
            if output:
                result.write(found, output)
            if picture and any(run["levels"] for run in found["runs"].values()):
                plot.save(found, picture)
    if errors := [error for run in found["runs"].values() for level in run["levels"] for error in level["errors"]]:
        raise SynthesisError(f"Some requests failed, and the times leave them out. The first: {errors[0]}")


def _check_usage(model: str | None, url: str | None, options: Json) -> None:
    if model is None and url is None:
        raise click.UsageError("Give a MODEL to load, or the --url of a server.")
    if options["concurrency"] and options["max_streams"]:
        raise click.UsageError("--max-streams bounds a search, and --concurrency replaces the search. Give one.")
    if options["arrival_rate"] and options["talk_ratio"]:
        raise click.UsageError("--arrival-rate and --talk-ratio each set when requests are sent. Give one.")
    for name in flags.typed(_SERVER if url is None else _ENGINE):
        reason = "needs --url" if url is None else "is for the embedded engine. A server is set up as it starts"
        raise click.UsageError(f"{flags.flag_of(name)} {reason}.")


def _check_outputs(output: Path | None, picture: Path | None, inputs: tuple[Path | None, ...]) -> None:
    named = [path.resolve() for path in (output, picture, *inputs) if path]
    if len(set(named)) < len(named):
        raise InputError("Two options name the same file, which would be overwritten.")
    for path in filter(None, (output, picture)):
        result.check_writable(path)
    if picture:
        plot.check(picture)


def _sweep_settings(options: Json) -> sweep.SweepSettings:
    most = max(options["concurrency"], default=options["max_streams"] or _MOST)
    limits = options["max_first_packet"] / 1000, options["max_gap"] / 1000
    pace = options["arrival_rate"], options["talk_ratio"]
    # The rate sets the load, and the streams only bound the requests in flight. So there is nothing to search for.
    streams = options["concurrency"] or (most,) * bool(options["arrival_rate"])
    return sweep.SweepSettings(streams, most, options["requests"], options["warmup"], *limits, *pace)


def _work(options: Json, embedded: bool) -> Workload:
    """With a seed, stock vLLM-Omni cannot sample a batch at once. So a server gets one only if --seed is given."""
    texts: tuple[str, ...] = TEXTS
    if options["input_file"]:
        from npu_tts.engine.textfile import read_lines

        texts = tuple(line for _, line in read_lines(options["input_file"], options["encoding"]))
    settings = flags.take(dict(options), _REQUEST)
    return Workload(texts, settings, 0 if embedded and options["seed"] is None else options["seed"])


@contextmanager
def _progress(title: str, count: int) -> Iterator[Callable[[], object]]:
    """The bar is redrawn only when a request ends, because a timer's thread would slow the engine down."""
    console, started = Console(stderr=True), time.perf_counter()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=count)
        yield lambda: bar.update(task, advance=1, refresh=True)
    logger.info("%s: %d request%s in %.1f s", title, count, "s" * (count > 1), time.perf_counter() - started)


def _measure(name: str, backend: Backend, loads: sweep.SweepSettings, facts: Json) -> Runs:
    if backend.work.texts is TEXTS:  # a text that the user gave is never left out
        backend.work = replace(backend.work, texts=texts_for(backend.accepts))
    for run in sweep.measure(backend, loads, _progress):
        yield name, backend.work, run | facts


def _served(url: str, model: str | None, work: Workload, loads: sweep.SweepSettings, options: Json) -> Runs:
    from npu_tts.bench.server import Server

    backend = Server(
        url, work, model=model, extra=options["body"], timeout=options["timeout"], api_key=options["api_key"]
    )
    yield from _measure("server", backend, loads, {"body": options["body"]})


def _embedded(model: str, work: Workload, loads: sweep.SweepSettings, options: Json) -> Runs:
    from npu_tts.bench.embedded import Embedded
    from npu_tts.engine import load
    from npu_tts.models import Request

    setup: Json = {"batch_size": loads.max_streams, "trial": Request.of("Trial", **work.settings)}
    setups = {"engine": setup | flags.take(dict(options), OPTIONS)}
    if options["baseline"]:
        setups["baseline"] = setups["engine"] | {"graphs": False, "fused": False, "int8": False, "nz": None}
    for name, chosen in setups.items():
        yield from _measure(name, Embedded(load(model, **chosen), work), loads, {"model": model})
        gc.collect()  # an engine and its graphs refer to each other, and the next needs their memory
