"""Whisper's word error rate for a trained voice as a caller hears it: `python -m benchmarks.phone`."""

import io
from collections.abc import Iterator, Sequence

import click
import numpy as np
import soundfile

import npu_tts

npu_tts.hide_unusable_torch_npu()

from benchmarks.sentences import SENTENCES  # noqa: E402
from npu_tts.engine.conversion import Converter, Output  # noqa: E402
from npu_tts.verify.words import Listener  # noqa: E402


def _ways(model: npu_tts.Synthesizer, text: str, speeds: Sequence[float]) -> Iterator[tuple[str, np.ndarray, int]]:
    def call(speed: float) -> np.ndarray:
        words = (f"{word} " for word in text.split())
        data = io.BytesIO(b"".join(model.stream(words, format="mulaw", speed=speed, seed=0)))
        return soundfile.read(data, format="RAW", subtype="ULAW", samplerate=8000, channels=1, dtype="float32")[0]

    plain = model.speak(text, seed=0).audio
    yield "plain", plain, model.sample_rate
    yield "word by word, mu-law", call(1), 8000
    for speed in speeds:
        yield f"word by word, mu-law, speed {speed:g}", call(speed), 8000
        # This is what a model with no speed of its own gets.
        stretched = Converter(Output(speed), model.sample_rate)(plain, last=True)
        yield f"stretched to speed {speed:g}", stretched, model.sample_rate


def measure(
    model: npu_tts.Synthesizer, listener: Listener, texts: Sequence[str], speeds: Sequence[float]
) -> dict[str, float]:
    counts: dict[str, np.ndarray] = {}
    for text in texts:
        for way, audio, rate in _ways(model, text, speeds):
            counts[way] = counts.get(way, 0) + np.array(listener.score(audio, rate, text)[:2])
    return {way: errors / words for way, (errors, words) in counts.items()}


@click.command(help=__doc__)
@click.option("--sentences", type=click.IntRange(1, len(SENTENCES)), default=len(SENTENCES))
@click.option("--speed", "speeds", type=float, multiple=True, default=(0.5, 0.8, 1.3, 2))
def main(sentences: int, speeds: tuple[float, ...]) -> None:
    model = npu_tts.load("rhasspy/piper-voices:en_US-ljspeech-medium", device="cpu", batch_size=1)
    for way, rate in measure(model, Listener("openai/whisper-base"), SENTENCES[:sentences], speeds).items():
        click.echo(f"| {way} | {rate:.1%} |")


if __name__ == "__main__":
    main()
