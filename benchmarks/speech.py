"""Checks real speech from trained weights: `python -m benchmarks.speech`. docs/piper.md has the method and figures.

A Piper voice speaks on each device, and Whisper transcribes it. Each Ascend row comes from a dry run.
"""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

import npu_tts
from benchmarks.piper_cpu import VOICES, piper_tts
from benchmarks.sentences import SENTENCES
from benchmarks.tables import markdown
from npu_tts.dryrun import counting
from npu_tts.platform.child import run
from npu_tts.platform.host import hide_unusable_torch_npu, in_dry_run

CHIPS = {"910B3": "bfloat16", "310P": "float16"}
_CHIP_TITLES = [f"{chip}, {dtype}" for chip, dtype in CHIPS.items()]
_OTHERS = ("Qwen3-TTS-12Hz-0.6B-CustomVoice", "Spark-TTS-0.5B", "VoxCPM-0.5B")


@dataclass(frozen=True)
class Speeches:
    audio: list[np.ndarray]
    counts: dict[str, int]  # of the dry run, without the start-up


def speak(
    model: str, texts: Sequence[str], half: str | None = None, latents: str | None = None, **options: Any
) -> Speeches:
    """One text at a time, as a stream. `half` names a float32 part of Piper to run in half precision.

    With a file of `latents`, only the vocoder runs.
    """
    hide_unusable_torch_npu()
    from npu_tts.models.piper.decoder import DTYPES

    DTYPES.pop(half or "", None)
    device = "npu" if in_dry_run() else "cpu"
    sizes: dict[str, Any] = {"chunk_frames": 1, "graphs": False} if latents else {}  # a real model's warm-up is slow
    tts = npu_tts.load(model, device=device, batch_size=1, max_length=256, self_check=False, **sizes)
    if latents:
        return Speeches([tts.decode(np.load(latents))], {})
    with counting() if in_dry_run() else nullcontext(Counter[str]()) as counts:
        audio = [np.concatenate(list(tts.stream(text, seed=seed, **options))) for seed, text in enumerate(texts)]
    return Speeches(audio, {key: counts[key] for key in ("host_launches", "syncs", "device_kernels", "cpu_fallbacks")})


def speak_on(chip: str, model: str, texts: Sequence[str], **options: Any) -> Speeches:
    with tempfile.TemporaryDirectory() as folder:
        job, result = json.dumps({"model": model, "texts": texts, **options}), Path(folder, "speeches.npz")
        child = sys.executable, "-m", "benchmarks.speech", "--child", job, str(result)
        status, output = run([sys.executable, "-m", "npu_tts", "dry-run", "--chip", chip, "--", *child])
        if status:
            raise click.ClickException(f"The dry run for {chip} failed:\n{output[-3000:]}")
        with np.load(result) as saved:
            counts, *audio = saved.values()
        return Speeches(audio, json.loads(str(counts)))


def distance(got: list[np.ndarray], want: list[np.ndarray]) -> str:
    """The ratio of signal to error over all the sentences, and in the worst one. It needs their lengths to agree."""
    if changed := sum(len(a) != len(b) for a, b in zip(got, want, strict=True)):
        return f"{changed} of {len(want)} sentences change their length"
    signal, error = np.array([(np.square(b).sum(), np.square(a - b).sum()) for a, b in zip(got, want, strict=True)]).T
    whole, worst = 10 * np.log10([signal.sum() / error.sum(), (signal / error).min()])
    return f"{whole:.1f} dB" + f" (worst {worst:.1f})" * (len(want) > 1)


def evidence(voice: str, texts: Sequence[str], whisper: str, chips: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The rows of the table. onnxruntime draws its own noise, so its distance is taken with none on either side."""
    import onnxruntime

    from npu_tts.models.checkpoint import locate
    from npu_tts.models.piper.voice import read_voice
    from npu_tts.verify.words import Listener

    described, listener = read_voice(locate(voice)), Listener(whisper)

    def row(name: str, speeches: Speeches, apart: str) -> dict[str, Any]:
        scores = [listener.score(a, described.sample_rate, text) for a, text in zip(speeches.audio, texts, strict=True)]
        errors, words = sum(score.errors for score in scores), sum(score.length for score in scores)
        seconds = sum(map(len, speeches.audio)) / described.sample_rate
        rates = {key: count / seconds for key, count in speeches.counts.items()}
        return {"run": name, "errors": errors, "words": words, "distance": apart, "per_second": rates}

    onnxruntime.set_seed(0)
    noisy, still = piper_tts(described.file, 0), piper_tts(described.file, 0, noise_scale=0, noise_w_scale=0)
    apart = distance([*map(still, texts)], speak(voice, texts, greedy=True).audio)
    yield row("piper-tts, onnxruntime", Speeches([*map(noisy, texts)], {}), apart)
    exact = speak(voice, texts)
    yield row("npu-tts, CPU, float32", Speeches(exact.audio, {}), "")
    for chip in chips:
        speeches = speak_on(chip, voice, texts)
        yield row(f"npu-tts, dry run for {chip}, {CHIPS[chip]}", speeches, distance(speeches.audio, exact.audio))


def _show_evidence(voice: str, texts: Sequence[str], whisper: str) -> None:
    rows = []
    for row in evidence(voice, texts, whisper, list(CHIPS)):
        rates = row["per_second"]
        counts = rates and "{host_launches:.1f}, {syncs:.1f}, {device_kernels:,.0f}".format(**rates)
        counts = f"{counts}, with CPU fallbacks" if rates.get("cpu_fallbacks") else counts or ""
        wer = f"{row['errors'] / row['words']:.1%} ({row['errors']} of {row['words']})"
        rows.append((row["run"], wer, row["distance"], counts))
    headings = "Word errors", "Distance from our float32", "Host launches, syncs, kernels a second"
    click.echo(markdown((voice.rpartition(":")[2], *headings), rows), nl=False)


def _show_parts(voice: str, texts: Sequence[str]) -> None:
    exact = speak(voice, texts).audio
    rows = []
    for name, half in (("The vocoder", None), ("The flow too", "flow"), ("The vocoder and the prompt stage", "prompt")):
        cells = (distance(speak_on(chip, voice, texts, half=half).audio, exact) for chip in CHIPS)
        rows.append((name, *cells))
    click.echo(markdown(("In half precision", *_CHIP_TITLES), rows), nl=False)


def _show_vocoders(size: str) -> None:
    from npu_tts.models import make_checkpoint

    rows = []
    for name in _OTHERS:
        with tempfile.TemporaryDirectory() as scratch:
            make_checkpoint(name, folder := Path(scratch, "model"), size, frames=0)
            tts = npu_tts.load(folder, device="cpu", batch_size=1, max_length=512)
            np.save(file := f"{scratch}/latents.npy", tts.speak(SENTENCES[0], seed=0, max_frames=12).latents)
            exact = [tts.decode(np.load(file))]
            del tts
            cells = (distance(speak_on(chip, str(folder), [], latents=file).audio, exact) for chip in CHIPS)
            rows.append((name, *cells))
    click.echo(markdown(("Vocoder alone, random weights", *_CHIP_TITLES), rows), nl=False)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--voice", default=VOICES[0])
@click.option("--whisper", default="openai/whisper-base")
@click.option("--sentences", type=click.IntRange(1, len(SENTENCES)), default=len(SENTENCES))
@click.option("--parts", is_flag=True, help="Show instead what half precision costs each part of the voice.")
@click.option("--vocoders", type=click.Choice(["tiny", "real"]), help="Show it for the other models' vocoders.")
@click.option("--child", nargs=2, hidden=True)
def main(voice: str, whisper: str, sentences: int, parts: bool, vocoders: str | None, child: tuple[str, str]) -> None:
    hide_unusable_torch_npu()
    try:
        if child:
            speeches = speak(**json.loads(child[0]))
            np.savez(child[1], json.dumps(speeches.counts), *speeches.audio)
        elif vocoders:
            _show_vocoders(vocoders)
        elif parts:
            _show_parts(voice, SENTENCES[:sentences])
        else:
            _show_evidence(voice, SENTENCES[:sentences], whisper)
    except npu_tts.NpuTtsError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
