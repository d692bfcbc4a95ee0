"""CosyVoice against the reference implementation, on the CPU in fp32."""

import functools

import numpy as np
import pytest

import npu_tts
from npu_tts.models.cosyvoice import RELEASES, layout, synthetic, text, unet
from npu_tts.models.cosyvoice.decoder import PAUSE_TOKENS
from tests.models.cosyvoice.reference import CASES, EVERY, FILE, FRAMES, TEXT, UNCLEAN, pausing, settings_of

AUDIO, MEL = 2e-3, 2e-3
RECORDED = np.load(FILE)


@pytest.fixture(scope="module")
def load(checkpoint, tmp_path_factory):
    @functools.lru_cache(1)
    def loaded(version, size):
        folder = checkpoint(f"cosyvoice{version}", "tiny" if size == "pausing" else size, FRAMES)
        folder = pausing(folder, tmp_path_factory.mktemp("pausing") / "model") if size == "pausing" else folder
        return npu_tts.load(folder, device="cpu", batch_size=1, max_length=512)

    return loaded


def gap(ours, recorded, scale):
    return np.abs(ours.ravel()[::EVERY][: len(recorded)] - recorded / scale).max()


def check(load, tmp_path, monkeypatch, version, case):
    model, left = load(version, CASES[case][0]), []
    want = {name.rpartition("/")[2]: RECORDED[name] for name in RECORDED if name.startswith(f"{version}/{case}/")}
    decoder, leave = model.engine._decoder, model.engine._decoder.leave
    monkeypatch.setattr(decoder, "leave", lambda slot: (left.append(decoder._utterances[slot]), leave(slot)))
    request = npu_tts.Request.of(TEXT, greedy=True, normalize=False, clean_text=False, **settings_of(case, tmp_path))
    whole, job = model.speak(request), model.engine.submit(model.plan(request), first_chunk=1)
    chunks = [*model.engine.stream(job)]

    assert whole.finish == job.finish == "stop" and len(chunks) > 1
    assert [each.tokens[each.first // 2 :] for each in left] == [want["tokens"].tolist()] * 2
    assert len(set(want["tokens"])) > 10, "a model that is stuck shows little"
    assert len(whole.audio) == sum(map(len, chunks)) == 960 * len(want["tokens"])
    assert whole.audio.std() > 0.02 and np.abs(whole.audio).max() < 0.99
    assert gap(whole.latents, want["whole mel"], 2048) < MEL
    assert gap(whole.audio, want["whole audio"], 32768) < AUDIO
    assert gap(np.concatenate(chunks), want["causal audio"], 32768) < AUDIO
    assert gap(whole.audio, want["causal audio"], 32768) > 10 * AUDIO, "the mask must matter"
    if version == 3:
        assert gap(np.concatenate(chunks), want["live audio"], 32768) < AUDIO
    else:
        assert np.abs(want["causal mel"][: len(want["live mel"])] - want["live mel"]).max() <= 1
    return left[0]


def cases(*sizes):
    return [(version, case) for version in (2, 3) for case in CASES if CASES[case][0] in sizes]


@pytest.mark.heavy
@pytest.mark.parametrize(("version", "case"), cases("tiny"))
def test_tokens_and_audio_equal_the_reference(load, tmp_path, monkeypatch, version, case):
    check(load, tmp_path, monkeypatch, version, case)


@pytest.mark.heavy
def test_so_do_those_of_the_flow_with_folded_biases(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(unet, "tiled_by_default", lambda target: True)
    model = npu_tts.load(checkpoint("cosyvoice2", "tiny", FRAMES), device="cpu", batch_size=1, max_length=512)
    check(lambda *_: model, tmp_path, monkeypatch, 2, "zero-shot")


@pytest.mark.heavy
def test_version_3_shortens_a_long_pause(load, tmp_path, monkeypatch):
    dropped = check(load, tmp_path, monkeypatch, 3, "long pauses").dropped
    assert dropped and set(dropped) <= PAUSE_TOKENS


@pytest.mark.slow
@pytest.mark.parametrize(("version", "case"), [*cases("deep"), (2, "long pauses")])
def test_real_depth(load, tmp_path, monkeypatch, version, case):
    assert not check(load, tmp_path, monkeypatch, version, case).dropped


@pytest.mark.slow
@pytest.mark.parametrize(("version", "case"), cases("real"))
def test_real_size(load, tmp_path, monkeypatch, version, case):
    check(load, tmp_path, monkeypatch, version, case)


@pytest.mark.heavy
@pytest.mark.parametrize("version", [2, 3])
def test_each_tag_has_the_reference_s_id(tmp_path, version):
    synthetic.write_configs(RELEASES[version].name, tmp_path)
    tokenizer = text.read_tokenizer(tmp_path / layout.LANGUAGE, version)
    assert tokenizer.encode("".join(text.added_words(version))).ids == RECORDED[f"{version}/added ids"].tolist()
    assert len(tokenizer.encode("<|im_end|>").ids) == len("<|im_end|>")


def test_a_text_is_cleaned_as_in_the_reference():
    assert [*map(text.cleaned, UNCLEAN)] == RECORDED["cleaned"].tolist()
