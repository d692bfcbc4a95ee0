"""However CosyVoice's flow is scheduled, cached and batched, a stream's audio is the same."""

import functools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import npu_tts
from npu_tts import Request, SynthesisError
from npu_tts.models import cosyvoice
from npu_tts.models.cosyvoice import decoder as cosy_decoder
from tests.models.cosyvoice.reference import FRAMES
from tests.support import assert_same_audio, differ, write_clip

pytestmark = pytest.mark.heavy

DRIFT = 1e-3  # the phase adds up the rounding of the pitch
BLOCK = 50


@pytest.fixture(scope="module")
def load(checkpoint):
    def loaded(version, batch_size=3):
        folder = checkpoint(f"cosyvoice{version}", "tiny", FRAMES)
        return npu_tts.load(folder, dtype="float32", batch_size=batch_size, max_length=256, flow_steps=2)

    return functools.cache(loaded)


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    """85 tokens, of which three blocks are whole. They fill one page of the flow's cache."""
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.wav", 3.4)


def calls_of(model, monkeypatch):
    """Gives a list that collects each call's rows, as (start, stop)."""
    solver, calls = model.engine._decoder._solver, []

    def run(call):
        calls.append([(row.start, min(row.stop, row.start + call.shape.frames)) for row in call.rows if row.utterance])
        type(solver).run(solver, call)

    monkeypatch.setattr(solver, "run", run)
    return calls


def together(model, requests, late=1):
    """Streams that begin `late` steps after each other."""
    jobs = []
    for request in requests:
        jobs.append(model.engine.submit(model.plan(request), first_chunk=1))
        for _ in range(late):
            model.engine.step()
    while not all(job.finish for job in jobs):
        model.engine.step()
    pool = model.engine._decoder.flow_pages
    assert pool.available == pool.size, "a page has leaked"
    return [np.concatenate(job.chunks) if not job.error else job.error for job in jobs]


def alone(model, request):
    return model.speak(replace(request, options={**request.options, "causal": True})).audio


@pytest.mark.parametrize("version", [2, 3])
def test_streams_in_a_crowd_get_their_own_audio(load, long_clip, monkeypatch, version):
    model = load(version)
    requests = [
        Request.of("One.", ref_audio=long_clip, seed=1, max_frames=60),
        Request.of("Two too.", voice="ada", seed=2, max_frames=45, temperature=1.3),
        Request.of("Three.", ref_audio=long_clip, instruct="Shout.", seed=3, max_frames=30),
        Request.of("Four.", voice="bo", seed=4, max_frames=3),
    ]
    want, solver = [alone(model, request) for request in requests], model.engine._decoder._solver
    monkeypatch.setattr(solver, "run", run := mock.Mock(wraps=solver.run))
    for got, each in zip(together(model, requests), want, strict=True):
        assert_same_audio(got, each, DRIFT)
    assert differ(want[0], want[2])
    assert max(len({row.slot for row in call.args[0].rows if row.utterance}) for call in run.call_args_list) > 1


@pytest.mark.parametrize("version", [2, 3])
def test_no_frame_is_computed_twice_and_a_clip_s_pages_are_shared(load, tmp_path, monkeypatch, version):
    model, clip = load(version), write_clip(tmp_path / "clip.wav", 3.4, seed=1)
    request = Request.of("Hello there.", ref_audio=clip, seed=1, max_frames=50)
    want, calls = alone(model, request), calls_of(model, monkeypatch)
    for first in (0, 128):
        calls.clear()
        assert_same_audio(*together(model, [request]), want, DRIFT)
        frames = [frame for call in calls for row in call for frame in range(*row)]
        assert frames == [*range(first, 2 * (85 + 50))] and len(calls) > 1


def test_a_stream_with_no_pages_is_computed_again(checkpoint, monkeypatch):
    """The pool has one page. The first stream outgrows it, and then the second gets it."""
    monkeypatch.setattr(cosy_decoder, "PAGES_A_SLOT", 0)
    monkeypatch.setattr(cosy_decoder, "MORE_PAGES", 1)
    model = npu_tts.load(checkpoint("cosyvoice3", "tiny", FRAMES), dtype="float32", max_length=256, flow_steps=2)
    requests = [Request.of("Hello there.", voice="bo", seed=seed, max_frames=70) for seed in (1, 2)]
    want, calls = [alone(model, request) for request in requests], calls_of(model, monkeypatch)
    for got, each in zip(together(model, requests), want, strict=True):
        assert_same_audio(got, each, DRIFT)
    assert [(0, BLOCK)] in calls and (0, 140) in calls[-1]


def test_nan_in_one_flow_reaches_no_other_request(load, long_clip):
    """The failed stream has filled more of its pages than the next one does, which reads them under a mask."""
    model = load(3)
    good, clip = Request.of("Fine.", voice="bo", seed=1, max_frames=20), model.encode_clip(long_clip)
    huge = npu_tts.models.EncodedClip({**clip.arrays, "mel": np.full_like(clip.arrays["mel"], 3e38)})
    want = alone(model, good)
    error, beside = together(model, [replace(good, voice=None, ref_audio=huge), good], late=0)
    assert "NaN or infinity" in error
    for got in (beside, *together(model, [good] * 3, late=0)):
        assert_same_audio(got, want, DRIFT)


def test_a_cancelled_stream_frees_its_pages(load):
    model = load(3)
    chunks, pool = model.stream("Hello there, you.", voice="ada", seed=1), model.engine._decoder.flow_pages
    assert len(next(chunks)) >= 0.4 * model.sample_rate and pool.available < pool.size
    chunks.close()
    assert pool.available == pool.size


@pytest.mark.parametrize("version", [2, 3])
def test_the_vocoder_alone_gives_a_speech_s_audio(load, version):
    model = load(version)
    speech = model.speak("Hello.", voice="ada", seed=1, max_frames=31)
    assert speech.finish == "max_frames" and speech.latents.shape == (31, 2, 80)
    assert_same_audio(model.decode(speech.latents), speech.audio, DRIFT)
    with pytest.raises(npu_tts.InputError, match=r"shaped \(2, 80\)"):
        model.decode(speech.latents[:, 0])


def test_a_speech_has_two_frames_for_each_token_and_fails_at_twenty(load):
    """The checkpoint would stop after 100 frames."""
    model, text = load(3), "x" * 59 + "."
    prompt = model.frontend.prepare(Request.of(text, voice="bo", seed=1))
    job = model.engine.submit(prompt)
    assert sum(map(len, model.engine.stream(job))) == 120 * 960
    with pytest.raises(SynthesisError, match="had not ended after 90 frames"):
        model.speak("x.", voice="bo", seed=1)


def test_a_pause_that_is_cut_still_reaches_the_limit(load, monkeypatch):
    monkeypatch.setattr(cosy_decoder, "PAUSE_TOKENS", frozenset(range(243)))
    speech = load(3).speak("Hello.", voice="bo", seed=1, max_frames=12)
    assert (speech.finish, speech.frames) == ("max_frames", 12)


def test_the_releases_have_the_sizes_that_plan_a_server(tmp_path):
    from npu_tts.models import language
    from npu_tts.models.cosyvoice import config, dit, layout, synthetic, tensors, unet

    for version, release in cosyvoice.RELEASES.items():
        synthetic.write_configs(release.name, folder := tmp_path / release.name)
        sizes, qwen = config.read_config(folder), language.read_config(folder / layout.LANGUAGE)
        parts = tensors.llm_tensors(sizes, qwen), tensors.flow_tensors(sizes), tensors.hift_tensors(sizes)
        llm, flow, hift = (sum(torch.Size(shape).numel() for shape in part.values()) for part in parts)
        widths = sum((unet if version == 2 else dit).table_widths(sizes.flow.decoder.estimator))
        assert (release.parameters, release.vocoder_parameters) == (llm + flow, hift)
        assert release.slot_values == cosyvoice.PAGES_A_SLOT * 128 * (20 * widths + (version == 2) * 21 * 512)
