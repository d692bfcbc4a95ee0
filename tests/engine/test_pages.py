"""The pool of KV pages: alone, and under an engine whose requests do not all fit in it."""

import functools
import random

import numpy as np
import pytest

import npu_tts
from npu_tts import Request
from npu_tts.graph import Buckets
from npu_tts.models.pages import PagePool
from tests.engine.reference import plain_speech
from tests.support import assert_same_audio, write_clip

INSTRUCTION = "Speak in a low, calm voice, and never hurry. " * 3  # with a token for each byte, more than a page


@pytest.mark.parametrize("seed", range(20))
def test_no_page_is_lost_or_written_by_two(seed):
    chance, pool = random.Random(seed), PagePool(Buckets.plan(4, 1024, 1, 0, positions=1536))
    open_slots, contents = {}, {}
    for _ in range(300):
        if (slot := chance.randrange(4)) not in open_slots:
            voice, pages = chance.choice("abc"), chance.randint(1, 8)
            keys = [f"{voice}{page}" for page in range(chance.randrange(pages))]
            if (shared := pool.open(slot, 128 * pages, keys)) is None:
                assert open_slots, "an empty pool takes any request"
                continue
            assert [contents[page] for page in pool.table[slot, : shared // 128]] == keys[: shared // 128]
            open_slots[slot] = [shared // 128, pages, keys]
        elif chance.random() < 0.3 or (state := open_slots[slot])[0] == state[1]:
            pool.close(slot)
            del open_slots[slot]
        else:
            column, _, keys = state
            pool.grow(slot, 128 * column + 1)
            page, state[0] = pool.table[slot, column], column + 1
            assert not any(
                page in pool.table[other, :held] for other, (held, *_) in open_slots.items() if other != slot
            )
            assert set(pool.table[slot]) == set(pool.table[slot, : state[0]]), "a row names only its own pages"
            contents[page] = keys[column] if column < len(keys) else None
            if state[0] >= len(keys):
                pool.share(slot, keys)
    for slot in open_slots:
        pool.close(slot)
    assert pool.available == pool.size == 12


@pytest.fixture(scope="module")
def stage(checkpoint):
    """Four slots and eight pages. Its requests reserve one to five pages, and most begin with the same one."""

    @functools.cache
    def make(name):
        folder = checkpoint(name, frames=0)
        model = npu_tts.load(
            folder, dtype="float32", batch_size=4, max_length=768, cache_positions=1024, chunk_frames=4
        )
        voices = [INSTRUCTION, INSTRUCTION, INSTRUCTION.upper(), "Sad", INSTRUCTION * 4]
        requests = [
            Request("Hello there" + " and there" * 9 * (n == 1), instruct=voice, seed=100 * n, max_frames=14 - 2 * n)
            for n, voice in enumerate(voices)
        ]
        return model, [plain_speech(folder, 768, request) for request in requests]

    return make


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["voicedesign", "voxcpm2"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=[pytest.mark.slow, pytest.mark.device]) for n in (1, 2))])
def test_joins_and_cancels_on_a_full_pool_change_no_audio_and_leak_no_page(stage, name, seed, monkeypatch):
    """The clock jumps at random, so listeners sit out steps too."""
    (model, cases), chance = stage(name), random.Random(f"{name} {seed}")
    engine, pool, solo, now, opened = model.engine, model.engine._decoder.pages, {}, [0.0], []
    monkeypatch.setattr(engine, "clock", lambda: now.__setitem__(0, now[0] + chance.random() / 100) or now[0])
    monkeypatch.setattr(pool, "open", lambda *args, real=pool.open: opened.append(real(*args)) or opened[-1])
    for number, (request, speech) in enumerate(cases[::-1] + chance.sample(cases * 2, 2 * len(cases))):
        solo[engine.submit(model.plan(request), chance.choice([None, 1, 1]))] = speech
        for _ in range(chance.randint(0, 2) if number > 3 else 0):
            engine.step()
        if number % 4 == 3 and (live := [job for job in solo if not job.finish]):
            engine.cancel(chance.choice(live))
    while engine.jobs:
        engine.step()

    for job, speech in solo.items():
        audio = np.concatenate([np.zeros(0), *job.chunks])
        assert job.finish in ("cancelled", speech.finish)
        if len(audio) or job.finish != "cancelled":
            assert_same_audio(audio, speech.audio[: len(audio) if job.finish == "cancelled" else None])
    assert None in opened and any(opened), "the pool was full at times, and pages were shared"
    assert pool.available == pool.size == 8


@pytest.mark.heavy
def test_a_long_prompt_is_read_between_the_steps_of_a_running_stream(stage):
    model, _ = stage("voicedesign")
    engine = model.engine
    running = engine.submit(model.plan("Hi", instruct="Sad", seed=1, max_frames=30), first_chunk=1)
    engine.step()
    long = engine.submit(model.plan("Hi", instruct="Loud. " * 95, seed=1, max_frames=4), first_chunk=1)
    before = running.frames
    engine.step()
    assert running.frames > before and not long.frames
    engine.step()
    assert long.frames
    engine.cancel(running, long)


@pytest.mark.heavy
def test_a_new_clip_is_heard_between_steps_and_survives_a_cancel(checkpoint, tmp_path):
    model = npu_tts.load(checkpoint("base", frames=0), device="cpu", batch_size=3, max_length=256, chunk_frames=2)
    clone = {"ref_audio": write_clip(tmp_path / "clip.wav", 3), "ref_text": "Hm", "seed": 1, "max_frames": 4}
    engine = model.engine
    running = engine.submit(model.plan("Hi", ref_audio=clone["ref_audio"], max_frames=40), first_chunk=1)
    engine.step()
    first, second = (engine.submit(model.plan("Hello", **clone)) for _ in range(2))
    engine.step()
    assert running.frames == 3 and not second.frames
    engine.cancel(first)
    while not second.finish:
        engine.step()
    engine.cancel(running)
    engine._decoder._states._contexts.clear()
    assert_same_audio(np.concatenate(second.chunks), model.speak("Hello", **clone).audio)


@pytest.mark.heavy
@pytest.mark.device
def test_a_prompt_with_nan_shares_no_page(checkpoint, poisoned):
    """The NaN is after the first page. It is also in a request that leaves before its first step."""
    model = npu_tts.load(poisoned(checkpoint("voicedesign")), batch_size=2, max_length=768, cache_positions=1024)
    engine, healthy = model.engine, Request("Hi", instruct=INSTRUCTION, seed=1, max_frames=4)
    with pytest.raises(npu_tts.SynthesisError, match="NaN"):
        model.speak("~", instruct=INSTRUCTION, max_frames=4)
    running = engine.submit(model.plan("Hi", instruct="Sad", max_frames=20))
    engine.step()
    unread = engine.submit(model.plan("Hi", instruct="~" * 600, max_frames=4))
    engine.step()
    assert not unread.finish
    engine.cancel(unread, running)
    assert all(cache._data.isfinite().all() for cache in engine._decoder._caches)
    assert model.speak(healthy).frames == 4
