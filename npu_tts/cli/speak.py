"""`npu-tts speak`."""

import json
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import click

from npu_tts.platform.host import hide_unusable_torch_npu
from npu_tts.platform.outputs import FORCE_HELP

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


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
    "With --input-file, a folder of numbered WAVs, in which a rerun resumes.",
)
@click.option("--force", is_flag=True, help=FORCE_HELP)
@click.option("--lora", metavar="PATH", help="A LoRA adapter, merged into the weights at load.")
@click.option("--voice", help="A preset voice. [default: the checkpoint's first]")
@click.option("--language", help="[default: auto]")
@click.option("--instruct", help="How to speak, or the voice to design.")
@click.option("--ref-audio", type=_FILE, help="A clip of the voice to clone, or its saved encoding.")
@click.option("--ref-text", help="What the clip says. Without it, only the voice is cloned.")
@click.option("--input-file", type=_FILE, help="One text a line.")
@click.option("--encoding", help="Of --input-file. [default: by its byte order mark, or UTF-8, or GBK]")
@click.option("--batch-size", type=int, help="Lines to speak at once. [default: up to 8]")
@click.option(
    "--stream", is_flag=True, help="Make the audio in chunks, starting with one frame. -o - gets each at once."
)
@click.option("--greedy", is_flag=True, help="Always take the likeliest choice, if the model can.")
@click.option("--seed", type=int, help="Every line gets this seed. [default: random]")
@click.option("--temperature", type=float, help="[default: the checkpoint's]")
@click.option("--top-k", type=int, help="[default: the checkpoint's]")
@click.option("--top-p", type=float, help="[default: the checkpoint's]")
@click.option("--repetition-penalty", type=float, help="[default: the checkpoint's]")
@click.option("--guidance", type=float, help="How closely a flow solver follows the text. [default: the model's]")
@click.option("--flow-steps", type=int, help="Steps of a flow solver. [default: the model's]")
@click.option(
    "--option", "options", multiple=True, metavar="NAME=VALUE", callback=_options, help="One of the model's own."
)
@click.option("--max-frames", type=int, help="Stop after this many frames. Replaces the guard against runaway speech.")
@click.option("--max-length", type=int, default=4096, show_default=True, help="Positions for prompt and speech.")
@click.option("--dtype", help="bfloat16, float16 or float32. [default: bfloat16; float16 on 310P, float32 on cpu]")
@click.option("--device", help="npu, cuda or cpu, with an index if needed. [default: the first of these found]")
@click.option("--eager", is_flag=True, help="Capture no graphs.")
@click.option("--no-fused", is_flag=True, help="Use each operator's plain PyTorch reference.")
@click.option("--no-triton", is_flag=True, help="Use the vendor's operators in place of our Triton kernels.")
@click.option("--int8", is_flag=True, help="Quantise the weights that a frame reads many times. The audio changes.")
@click.option("--nz/--no-nz", default=None, help="Ascend's tiled weight layout. [default: on 310P only]")
@click.option("--off", multiple=True, metavar="PATH", help="Switch off one fast path, such as swiglu or graph:vocoder.")
@click.option("--strict/--no-strict", default=None, help="Fail instead of falling back to a slower path.")
@click.option("--self-check/--no-self-check", default=None, help="Try each fast path first. [default: on a card]")
@click.option("--timings", is_flag=True, help="Print the time of each stage. Each then gets a graph of its own.")
def speak(
    model: str,
    text: str | None,
    output: Path,
    force: bool,
    lora: str | None,
    input_file: Path | None,
    encoding: str | None,
    batch_size: int | None,
    stream: bool,
    flow_steps: int | None,
    max_length: int,
    dtype: str | None,
    device: str | None,
    eager: bool,
    no_fused: bool,
    no_triton: bool,
    int8: bool,
    nz: bool | None,
    off: tuple[str, ...],
    strict: bool | None,
    self_check: bool | None,
    timings: bool,
    **settings: Any,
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
    settings = {name: value for name, value in settings.items() if value is not None}
    at_start: dict[str, Any] = {} if flow_steps is None else {"flow_steps": flow_steps}
    files = Files(model, lora, settings | at_start | {"dtype": dtype, "int8": int8}, input_file, force)
    left = speaking.left_to_do(lines, output, files) if input_file else []
    if input_file and not left:
        return
    if not input_file and str(output) != "-":
        files.check_one(output, lines[0][1])
    synthesizer = load(
        model,
        trial=Request.of(lines[0][1] if len(lines) == 1 else "Trial", **settings),
        lora=lora,
        device=device,
        dtype=dtype,
        fused=not no_fused,
        triton=not no_triton,
        int8=int8,
        nz=nz,
        off=off,
        strict=strict,
        self_check=self_check,
        batch_size=min(8, len(lines)) if batch_size is None else batch_size,
        max_length=max_length,
        graphs=not eager,
        stage_graphs=timings,
        **at_start,
    )
    with print_timings(synthesizer.engine.target.device) if timings else nullcontext():
        if input_file:
            speaking.speak_lines(synthesizer, left, settings, output, files)
        else:
            speaking.speak_one(synthesizer, lines[0][1], settings, output, files, stream)
