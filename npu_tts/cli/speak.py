"""`npu-tts speak`."""

import json
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import click

from npu_tts.cli import flags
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
    "With --input-file, a folder of numbered WAV files. A second run makes only the missing ones.",
)
@flags.force_flag
@click.option("--input-file", type=flags.FILE, help="A file with one text on each line.")
@flags.encoding_flag
@flags.voice_flags
@click.option(
    "--stream",
    is_flag=True,
    help="Make the audio in chunks, starting with one frame. With -o -, each is written at once.",
)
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
    timings: bool,
    **given: Any,
) -> None:
    """Speak TEXT, or each line of a file, with no server. MODEL is a hub id, a folder or a model file."""
    if (text is None) == (input_file is None):
        raise click.UsageError("Give either TEXT or --input-file.")
    if input_file and (stream or str(output) == "-"):
        raise click.UsageError("--input-file writes a folder of whole WAVs, so it takes neither --stream nor -o -.")
    hide_unusable_torch_npu()
    from npu_tts.cli import speaking
    from npu_tts.cli.speak_files import Files
    from npu_tts.engine import load
    from npu_tts.engine.textfile import read_lines
    from npu_tts.models import Request
    from npu_tts.profiler.stopwatch import print_timings

    lines = read_lines(input_file, encoding) if input_file else [(0, text or "")]
    options = {"batch_size": min(Options.batch_size, len(lines))} | flags.take(given, OPTIONS)
    options |= {"stage_graphs": True} if timings else {}
    settings = flags.take(given, [*given])
    files = Files(model, Options.of(**options), settings, input_file, force)
    left = speaking.left_to_do(lines, output, files) if input_file else []
    if input_file and not left:
        return
    if not input_file and str(output) != "-":
        files.check_one(output, lines[0][1])
    synthesizer = load(model, trial=Request.of(lines[0][1] if len(lines) == 1 else "Trial", **settings), **options)
    with print_timings(synthesizer.engine.target.device) if timings else nullcontext():
        if input_file:
            speaking.speak_lines(synthesizer, left, settings, output, files)
        else:
            speaking.speak_one(synthesizer, lines[0][1], settings, output, files, stream)
