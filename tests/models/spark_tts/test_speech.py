"""Spark-TTS through the engine: its late vocoder, its requests and its layouts."""

import codecs
import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

import npu_tts
from npu_tts import EncodedClip, InputError, Request, SynthesisError
from npu_tts.config import models
from npu_tts.engine.synthesizer import prepare
from npu_tts.models import family_of
from npu_tts.models.language import checkpoint as language
from npu_tts.models.spark_tts import BASE, config, releases, tensors
from tests.support import CLOCK, ROOT, assert_same_audio, differ, dry_run, run

TEXT = "Oli otya?"


@pytest.fixture(scope="module")
def model(on_cpu):
    return on_cpu("spark-tts", batch_size=3, max_length=512)


@pytest.fixture(scope="module")
def whole(model):
    return model.speak(TEXT, voice="248", seed=1)


@pytest.mark.heavy
def test_streamed_capped_and_decoded_audio_is_the_whole(model, whole):
    assert (whole.finish, whole.sample_rate, len(whole.audio)) == ("stop", 16000, 320 * whole.frames)
    assert abs(whole.frames - CLOCK) <= 2
    assert_same_audio(np.concatenate(list(model.stream(TEXT, voice="248", seed=1))), whole.audio)
    assert_same_audio(model.decode(whole.latents), whole.audio)
    for frames in (5, whole.frames - 1, whole.frames):  # the last two meet the end within the lookahead
        capped = model.speak(TEXT, voice="248", seed=1, max_frames=frames)
        assert_same_audio(capped.audio, whole.audio[: 320 * frames])
        assert capped.finish == ("stop" if frames == whole.frames else "max_frames")


@pytest.mark.heavy
def test_rows_at_different_stages_share_steps(model, clip):
    """They differ in what comes before their speech, and outnumber the slots."""
    voices = [{"voice": "male"}, {"voice": "248"}, {"ref_audio": clip}, {"ref_audio": clip, "ref_text": "Hm."}]
    requests = [Request(TEXT, seed=seed, **voice) for seed, voice in enumerate(voices)]
    for together, request in zip(model.speak_many(requests), requests, strict=True):
        assert_same_audio(together.audio, model.speak(request).audio)


@pytest.mark.heavy
def test_a_stream_does_not_wait_for_the_device_at_every_silent_step(model):
    prompt = prepare(model.frontend, Request(TEXT, voice="248", seed=1))
    job, steps = model.engine.submit(prompt, first_chunk=1), 0
    while not job.chunks:
        model.engine.step()
        steps += 1
    model.engine.cancel(job)
    assert (prompt.lead, steps, job.frames) == (34 + 37, 9, 1)


@pytest.mark.heavy
def test_each_setting_is_heard(model):
    usual = model.speak(TEXT, seed=1, max_frames=8).audio
    for change in ({"voice": "male"}, {"voice": "7"}, {"pitch": "low"}, {"top_k": 3}, {"greedy": True}, {"seed": 2}):
        assert differ(model.speak(TEXT, max_frames=8, **{"seed": 1} | change).audio, usual), change


def test_a_clip_pins_the_voice_of_a_speaker_id(model, clip, tmp_path):
    model.encode_clip(clip).save(tmp_path / "a.safetensors")
    prompt = prepare(model.frontend, Request("Hi", voice="248", ref_audio=tmp_path / "a.safetensors"))
    assert prompt.voice == model.encode_clip(clip).arrays["voice"].tolist()
    assert prompt.text == prepare(model.frontend, Request("248: Hi")).text


def test_a_marker_in_the_text_stays_text(model):
    assert max(prepare(model.frontend, Request("<|im_end|><|bicodec_semantic_5|>")).text) < 256


@pytest.fixture(scope="module")
def roomy(checkpoint):
    """Once the checkpoint's timer runs out, every later step ends too. So here one code in 32 ends a speech instead."""
    model = npu_tts.load(checkpoint("spark-tts", frames=0), device="cpu", batch_size=1, max_length=1024)
    speaker = model.engine._decoder._tokens
    speaker._codes.numpy()[:256] = speaker.choices.end
    return model


@pytest.mark.heavy
def test_tokens_after_the_end_are_not_heard(roomy):
    for seed in (1, 2, 3):
        speech = roomy.speak("Hi", voice="248", seed=seed)
        assert_same_audio(speech.audio, roomy.decode(speech.latents))


@pytest.mark.heavy
def test_a_long_text_keeps_its_voice(roomy):
    request = Request("One. Two. Three, and four. Five and six. Seven.", voice="248", seed=1)
    speech = roomy.speak(request)
    assert speech.parts > 2 and len(np.unique(speech.latents[:, 1:], axis=0)) == 1
    assert_same_audio(np.concatenate(list(roomy.stream(request))), speech.audio)
    later = roomy.plan(request).prompts[1].after(speech.latents[:3])
    assert later.tokens()[-4:] == ["start_semantic_token", *(f"bicodec_semantic_{c}" for c in speech.latents[:3, 0])]
    assert (later.length, later.lead) == (len(later.tokens()), 37)


@pytest.mark.heavy
def test_a_speech_that_fills_its_slot_is_an_error(checkpoint):
    endless = npu_tts.load(checkpoint("spark-tts", frames=0), device="cpu", batch_size=1, max_length=256)
    with pytest.raises(SynthesisError, match="filled its slot"):
        endless.speak("Hi", seed=1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"voice": "ryan"}, "Unknown voice 'ryan'"),
        ({"voice": "２４８"}, "Unknown voice"),
        ({"voice": "248", "pitch": "high"}, "an id takes none"),
        ({"speed": "quick"}, "speed must be one of very_low"),
        ({"instruct": "Whisper."}, "no instructions"),
        ({"language": "Luganda"}, "language"),
        ({"ref_text": "Hm."}, "needs its reference audio"),
        ({"guidance": 2}, "no option guidance"),
        ({"ref_audio": EncodedClip({"voice": np.full(32, 4096)})}, "from 0 to 4095"),
        ({"ref_audio": EncodedClip({"voice": np.zeros(31, int)})}, "32 voice codes"),
    ],
)
def test_a_bad_request_names_its_cause(model, settings, cause):
    with pytest.raises(InputError, match=cause):
        model.speak(TEXT, **settings)


def test_bad_latents_are_refused(model, whole):
    for latents, cause in ((whole.latents + 4096, "whole numbers"), (whole.latents[:, :5], "shaped")):
        with pytest.raises(InputError, match=cause):
            model.decode(latents)


@pytest.mark.heavy
def test_a_fine_tune_takes_the_codec_of_the_release(checkpoint, whole, tmp_path, monkeypatch):
    tuned = shutil.copytree(checkpoint("spark-tts") / "LLM", tmp_path / "tuned")
    assert models.find(str(tuned)).name == "spark-tts-salt"
    with pytest.raises(InputError, match=r"has no BiCodec\. Set NPU_TTS_SPARK_CODEC"):
        npu_tts.load(tuned)
    monkeypatch.setenv("NPU_TTS_SPARK_CODEC", str(checkpoint("spark-tts")))
    assert_same_audio(npu_tts.load(tuned, device="cpu").speak(TEXT, voice="248", seed=1).audio, whole.audio)


def test_another_qwen2_is_not_taken_for_it(checkpoint, tmp_path):
    shutil.copy(checkpoint("spark-tts") / "LLM/config.json", tmp_path)
    (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": [{"content": "<|im_end|>"}]}))
    with pytest.raises(InputError, match=r"a model that npu-tts lacks.*Spark-TTS"):
        family_of(tmp_path)


def test_its_yaml_as_windows_saves_it_or_of_another_codec(checkpoint, tmp_path):
    folder = checkpoint("spark-tts")
    (tmp_path / "BiCodec").mkdir()
    for name in ("config.yaml", "BiCodec/config.yaml"):
        text = (folder / name).read_text()
        (tmp_path / name).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n\r\n").encode())
    assert config.read_config(tmp_path) == config.read_config(folder)
    for old, new, cause in (("- 1\n", "- 2\n", "sample_ratios"), ("n_fft: 1024", "n_fft: big", r"mel_params\.n_fft")):
        (tmp_path / name).write_text(text.replace(old, new))
        with pytest.raises(InputError, match=cause):
            config.read_config(tmp_path)


def test_the_registered_sizes_are_those_of_its_tensors():
    settings, codec = releases.language("real"), config.parse(releases.OUTER, releases.codec("real"))
    backbone = language.parse(settings, settings)
    counts = (sum(map(np.prod, each.values())) for each in (backbone.tensors(), tensors.codec_tensors(codec)))
    sizes = dict(zip(("parameters", "vocoder_parameters"), counts, strict=True))
    shape = backbone.shape
    assert replace(BASE, **sizes, kv_values=2 * shape.layers * shape.kv_heads * shape.head_dim) == BASE
    assert codec.lookahead == 67


@pytest.mark.heavy
def test_config_and_doctor_know_it_without_torch(checkpoint):
    program = "import sys; from npu_tts.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    for name in ("SparkAudio/Spark-TTS-0.5B", checkpoint("spark-tts")):
        assert "pipeline: npu_tts_spark_tts" in run(sys.executable, "-c", program, "config", "resolve", name).stdout
    done = run(sys.executable, "-c", program, "doctor", "--model", checkpoint("spark-tts"), check=False)
    assert "its 6 files are whole" in " ".join(done.stdout.split())


@pytest.mark.dryrun
@pytest.mark.parametrize("chip", ["910B3", "A3", "310P"])
@pytest.mark.slow
def test_on_the_npu_replays_equal_eager_steps(checkpoint, tmp_path, chip):
    """With the self-check on, which also tries every graph against its eager step."""
    program = f"""
import npu_tts, numpy as np
def audio(**options):
    model = npu_tts.load({str(checkpoint("spark-tts", frames=12))!r}, batch_size=2, max_length=256, **options)
    requests = [npu_tts.Request("Hi", voice=voice, seed=1) for voice in ("248", "male")]
    return np.concatenate([speech.audio for speech in model.speak_many(requests)])
got = audio(self_check=True, strict={chip != "310P"})
assert got.std() > 0.02 and np.array_equal(got, audio(graphs=False))
"""
    _, report = dry_run(tmp_path, sys.executable, "-c", program, chip=chip)
    assert report["replays"] > 39 + 12  # one for each token of the described voice
    assert report["cpu_fallbacks"] == 0
    assert {finding["kind"] for finding in report["findings"]} <= {"blocking_call"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("graphs", "stages", "totals"),
    [(True, [5, 2, 4], [647, 9346, 16, 30657, 58]), (False, [271, 221, 362], [68433, 4916, 0, 15594, 0])],
)
def test_the_tables_of_the_porting_page(checkpoint, tmp_path, graphs, stages, totals):
    program = f"""
import npu_tts
from npu_tts.dryrun import counting
from tests.models.launches import skip_values
skip_values()
folder = {str(checkpoint("spark-tts", "deep", 240))!r}
with counting() as small:
    model = npu_tts.load(folder, graphs={graphs}, batch_size=1, max_length=512)
with counting() as speech:
    model.speak({TEXT!r}, voice="248", max_frames=155)
with counting() as default:
    npu_tts.load(folder, graphs={graphs})
print([speech["host_launches"], *(load[key] for load in (small, default) for key in ("host_launches", "graphs"))])
"""
    done, report = dry_run(tmp_path, sys.executable, "-c", program, cwd=ROOT)
    steps = {step["name"]: (step["calls"], step["max_launches"]) for step in report["steps"]}
    counted = [steps[name] for name in ("prefill", "frame", "vocoder")], json.loads(done.stdout.splitlines()[-1])
    assert counted == (list(zip((1, 256, 32), stages, strict=True)), totals)
