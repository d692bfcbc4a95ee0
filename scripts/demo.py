"""Speaks a sentence on the fast path and prints its figures. `make demo` runs this."""

import argparse
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import npu_tts
from npu_tts.config import models, omni
from npu_tts.dryrun import counting, launcher
from npu_tts.platform import hardware, host, releases
from npu_tts.platform.chips import parse_chip

SENTENCE = "Hello! This is real speech, and it was made on a computer with no special hardware."
ON_A_CARD = "Hello! This sentence was made on your own card."
OUTPUT = Path("demo.wav")
_COUNTS = ("host_launches", "syncs", "device_kernels", "cpu_fallbacks")


def find_model(name: str, scratch: Path) -> Path:
    """If a release cannot be downloaded, use a random checkpoint in its layout."""
    from npu_tts.models import make_checkpoint
    from npu_tts.models.checkpoint import locate

    try:
        return locate(name)
    except npu_tts.InputError as refusal:
        try:
            make_checkpoint(name, scratch, "deep" if host.in_dry_run() else "real")
        except npu_tts.InputError:
            raise refusal from None
        print(refusal)
    print("So this uses a random checkpoint of the same depth. It makes noise, not speech.")
    return scratch


def needs(model: models.Model) -> dict[str, object]:
    """Return the settings that this checkpoint requires."""
    import numpy as np

    if model.needs == "ref_audio":
        print("This checkpoint clones a voice. The demo has no clip, so it gives it a hum.")
        return {"ref_audio": (0.2 * np.sin(np.arange(48000) * 0.04), 24000)}
    return {"instruct": "A calm, clear voice."} if model.needs == "instruct" else {}


def demonstrate(name: str, scratch: Path) -> None:
    host.hide_unusable_torch_npu()
    import torch

    checkpoint = find_model(name, scratch)
    model = npu_tts.load(checkpoint, device="npu", batch_size=1)
    soc = torch.get_device_module("npu").get_device_name()
    release = models.at(checkpoint)
    assert release
    cards = hardware.detect() or hardware.named(soc)
    print(f"\nThe serving config for {soc}:\n\n{omni.resolve(release, cards, releases.MAIN).yaml}")
    print(model.engine.describe(), end="\n\n")

    text = SENTENCE if host.in_dry_run() else ON_A_CARD
    request, started = npu_tts.Request.of(text, seed=0, **needs(release)), time.perf_counter()
    with counting() if host.in_dry_run() else nullcontext() as counts:
        speech = model.speak(request)
    elapsed = time.perf_counter() - started
    speech.save(OUTPUT)
    print(f'Wrote {OUTPUT}: {speech.frames} frames, {speech.seconds:.1f} s, from the text "{text}"')
    if counts is None:
        print(f"On this card: {elapsed:.2f} s, RTF {elapsed / speech.seconds:.3f}.")
        return
    print("Exact counts from the dry run, including the prompt (these are not timings):")
    print(f"  {'':<16}{'a frame':>9}{'a second':>11}")
    for key in _COUNTS:
        print(
            f"  {key.replace('_', ' '):<16}{counts[key] / speech.frames:>9,.2f}{counts[key] / speech.seconds:>11,.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--chip", default="910B3", help="the chip of the dry run")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        if not host.in_dry_run() and not host.has_card():
            print(f"There is no Ascend card here, so this is a dry run for {args.chip}.")
            status, _ = launcher.run([sys.executable, *sys.argv], parse_chip(args.chip))  # it prints its own counts
            sys.exit(status)
        with tempfile.TemporaryDirectory() as scratch:
            demonstrate(args.model, Path(scratch))
    except npu_tts.NpuTtsError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
