"""`npu-tts speak`."""

import json
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import click

from npu_tts.cli import flags
from npu_tts.models.output import FASTEST, FORMATS, SLOWEST
from npu_tts.options import OPTIONS, Options
from npu_tts.platform.host import hide_unusable_torch_npu


def _options(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    """A value is read as JSON where it can be, and as text otherwise."""
    options = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not name or not equals:
            raise click.BadParameter(f"{name + equals + value!r} is not NAME=VALUE.")
        options[name] = value
        with suppress(ValueError, RecursionError):
            options[name] = json.loads(value)
    return options


@click.command()
@click.argument("model")
@click.argument("text", required=False)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path, allow_dash=True),
    help="A .wav, .flac, .mp3 or .ogg file, or - for raw 16-bit samples on stdout. "
    "With --input-file, a folder with a file for each line. A second run makes only the missing ones.",
)
@flags.force_flag
@click.option("--input-file", type=flags.FILE, help="A file with a text, or a JSON object, on each line.")
@flags.encoding_flag
@flags.voice_flags
@click.option(
    "--stream",
    is_flag=True,
    help="Make the audio in chunks, starting with one frame. With -o -, each is written at once.",
)
@click.option(
    "--format",
    metavar="NAME",
    help=f"One of {', '.join(FORMATS)}. The last three have no header, unless -o names a .wav file. "
    "mulaw and alaw are at 8 kHz. [default: by the suffix]",
)
@click.option("--sample-rate", type=int, metavar="HZ", help="[default: the model's]")
@click.option("--speed", type=float, help=f"From {SLOWEST} to {FASTEST}. The pitch stays. [default: 1]")
@click.option(
    "--subtitles",
    type=click.Path(path_type=Path),
    help="An .srt or .vtt file for each sentence's times. With --input-file, give srt or vtt. "
    "This implies --by-sentence.",
)
@click.option("--by-sentence", is_flag=True, default=None, help="Speak each sentence in a pass of its own.")
@click.option(
    "--normalize/--no-normalize",
    default=None,
    help="Spell out numbers, dates, money and units. [default: as the model's reference implementation does]",
)
@click.option("--dictionary", type=flags.FILE, help="A file of words and what to speak in their place.")
@click.option("--greedy", is_flag=True, help="Always take the likeliest choice, if the model can.")
@click.option("--seed", type=int, help="Every line gets this seed. [default: random]")
@click.option("--temperature", type=float, help="[default: the checkpoint's]")
@click.option("--top-k", type=int, help="[default: the checkpoint's]")
@click.option("--top-p", type=float, help="[default: the checkpoint's]")
@click.option("--repetition-penalty", type=float, help="[default: the checkpoint's]")
@click.option("--guidance", type=float, help="How closely a flow solver follows the text. [default: the model's]")
@click.option(
    "--option",
    "options",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_options,
    help="Set an option that the model's page lists.",
)
@click.option(
    "--max-frames", type=int, help="Stop after this many frames. This replaces the check for speech that never ends."
)
@click.option("--timings", is_flag=True, help="Print the time of each stage. This implies --stage-graphs.")
@flags.start_flags(defaults={"batch_size": f"the number of texts, up to {Options.batch_size}"})
def speak(
    model: str,
    text: str | None,
    output: Path,
    force: bool,
    input_file: Path | None,
    encoding: str | None,
    stream: bool,
    subtitles: Path | None,
    timings: bool,
    **given: Any,
) -> None:
    """Speak TEXT, or each line of a file, with no server. MODEL is a hub id, a folder or a model file.

    If TEXT is -, it is read from stdin as it comes, and speech starts at its first clause.
    """
    if (text is None) == (input_file is None):
        raise click.UsageError("Give either TEXT or --input-file.")
    if input_file and (stream or str(output) == "-"):
        raise click.UsageError("--input-file writes a folder of whole files, so it takes neither --stream nor -o -.")
    hide_unusable_torch_npu()
    from npu_tts.cli.speak_batch import Batch
    from npu_tts.cli.speak_files import Files
    from npu_tts.cli.speaking import Single
    from npu_tts.engine import load
    from npu_tts.profiler.stopwatch import print_timings

    options = flags.take(given, OPTIONS) | ({"stage_graphs": True} if timings else {})
    settings = flags.take(given, [*given]) | ({"by_sentence": True} if subtitles else {})
    files = Files(model, Options.of(**options), input_file, force)
    job: Batch | Single
    with ExitStack() as stack:
        if input_file:
            job = stack.enter_context(Batch(settings, output, subtitles, files))
            job.read(input_file, encoding)
        else:
            job = Single(text or "", encoding, settings, output, subtitles, files, stream)
        if job.count:
            options = {"batch_size": min(Options.batch_size, job.count)} | options
            synthesizer = load(model, trial=job.trial, **options)
            with print_timings(synthesizer.engine.target.device) if timings else nullcontext():
                job.speak(synthesizer)
