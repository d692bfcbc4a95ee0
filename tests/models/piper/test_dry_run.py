"""A trained voice on the real torch-npu."""

import os
import re
import sys

import pytest

from benchmarks import speech
from benchmarks.sentences import SENTENCES
from npu_tts.verify.words import Listener
from tests.support import NPU_TTS, ROOT, dry_run, piper_voice, read_wav, run, serving_python, whisper

pytestmark = pytest.mark.dryrun


def test_the_demo_speaks_after_a_self_check_that_shows_its_progress(tmp_path):
    piper_voice()
    (model,) = re.findall(r'demo\.py "(.*?)"', run("make", "--dry-run", "demo", "CARD=", cwd=ROOT).stdout)
    variables = os.environ | {"NPU_TTS_SELF_CHECK": "1", "NPU_TTS_CACHE": str(tmp_path / "cache")}
    done = run(sys.executable, ROOT / "scripts" / "demo.py", model, cwd=tmp_path, env=variables)
    assert re.search(r"^Self-check, \d+ s: .*Trials passed: \d+", done.stderr, re.MULTILINE)
    assert re.search(r"self-check +passed", done.stdout) and " eager: " not in done.stdout
    assert re.search(r"unfold +triton", done.stdout) and re.search("add_layer_norm +npu_add_layer_norm", done.stdout)
    rates = {
        name: float(rate) for name, rate in re.findall(r"^  ([a-z ]+?) +[\d.]+ +([\d.]+)$", done.stdout, re.MULTILINE)
    }
    assert rates["host launches"] <= 40 and rates["cpu fallbacks"] == 0
    (text,) = re.findall(r'from the text "(.*)"', done.stdout)
    score = Listener(whisper()).score(read_wav(tmp_path / "demo.wav"), 22050, text)
    assert score.errors <= 1, score


def test_a_card_keeps_its_own_default_and_gets_the_gpl_extra_only_for_a_voice():
    def recipe(*settings):
        return run("make", "--dry-run", "demo", "CARD=/dev/davinci0", *settings, cwd=ROOT).stdout

    assert "Qwen3-TTS" in recipe() and "[piper]" not in recipe()
    assert '".[piper]"' in recipe("MODEL=voices/ann.onnx")


@pytest.mark.parametrize(
    ("chip", "counts", "decibels"),
    [("910B3", (41, 7, 1652), 35), pytest.param("310P", (41, 7, 3080), 50, marks=pytest.mark.slow)],
)
def test_counts_and_distance_from_float32(chip, counts, decibels):
    """Half precision in the flow or before it would fail this: see `python -m benchmarks.speech --parts`.

    The sentence's start takes 5 launches, and each of its 6 steps takes 6.
    """
    voice, texts = str(piper_voice()), SENTENCES[:1]
    takes = speech.speak_on(chip, voice, texts)
    assert tuple(takes.counts[key] for key in ("host_launches", "syncs", "device_kernels", "cpu_fallbacks")) == (
        *counts,
        0,
    )
    assert float(speech.distance(takes.audio, speech.speak(voice, texts).audio).split(" dB")[0]) > decibels


@pytest.mark.slow
def test_whisper_understands_it_as_well_as_piper_tts():
    """docs/piper.md quotes this run."""
    theirs, *ours = speech.evidence(str(piper_voice()), SENTENCES, str(whisper()), list(speech.CHIPS))
    assert theirs["errors"] / theirs["words"] < 0.05
    assert all(row["errors"] - theirs["errors"] <= 0.02 * row["words"] for row in ours), ours
    assert ours[1]["per_second"]["host_launches"] <= 40
    assert [row["per_second"]["cpu_fallbacks"] for row in ours[1:]] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "release"), [("910B3", "2.13"), ("A3", "2.10"), ("310P", "2.13")])
def test_verify(tmp_path, chip, release):
    python = sys.executable if release == "2.13" else serving_python()
    sizes = "--batch-size", 2, "--frames", 4, "--speeches", 1, "--max-frames", 12
    command = python, *NPU_TTS[1:], "verify", piper_voice(), *sizes, "-o", tmp_path / "out"
    done, report = dry_run(tmp_path, *command, chip=chip, python=python)
    assert "skipped" not in done.stdout and report["cpu_fallbacks"] == 0
