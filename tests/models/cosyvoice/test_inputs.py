"""CosyVoice's folders as people have them, and what is wrong in a folder or a request."""

import shutil
import sys

import numpy as np
import pytest
import torch

import npu_tts
from npu_tts import InputError, Request
from npu_tts.config import models
from npu_tts.engine.parts import plan
from npu_tts.engine.synthesizer import prepare
from npu_tts.models import EncodedClip
from npu_tts.models.cosyvoice import tensors
from npu_tts.models.cosyvoice.config import read_config
from npu_tts.models.cosyvoice.family import check_tensors
from npu_tts.models.cosyvoice.frontend import CosyFrontend
from tests.models.cosyvoice.reference import FRAMES
from tests.support import write_clip

pytestmark = pytest.mark.heavy
SYSTEM = "You are a helpful assistant."


@pytest.fixture(scope="module")
def frontends(checkpoint):
    return {version: CosyFrontend(checkpoint(f"cosyvoice{version}", "tiny", FRAMES)) for version in (2, 3)}


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("cosyvoice3", "tiny", FRAMES), tmp_path / "model")


def edit(folder, old, new):
    text = (folder / "cosyvoice3.yaml").read_text()
    assert old in text
    (folder / "cosyvoice3.yaml").write_text(text.replace(old, new, 1))


def test_the_yaml_is_read_and_never_run(folder):
    before = read_config(folder)
    edit(folder, "static_chunk_size: 50", "static_chunk_size: !ref <chunk_size> * <ratio>")
    edit(folder, "sample_rate:", f"chunk_size: 25\nratio: 2\n_x: !apply:os.mkdir [{folder}/ran]\nsample_rate:")
    assert read_config(folder) == before and not (folder / "ran").exists()
    assert models.at(folder).name == "Fun-CosyVoice3-0.5B-2512"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_yaml_saved_on_windows_is_the_same(folder, encoding):
    before, path = read_config(folder), folder / "cosyvoice3.yaml"
    path.write_bytes(("# 配置\n\n" + path.read_text()).replace("\n", "\r\n").encode(encoding))
    assert read_config(folder) == before


BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("sample_rate: 24000", "sample_rate: 24000\nx: !shell ls", "line 2: npu-tts does not know the tag !shell"),
        ("sample_rate: 24000", "x: !!python/object/apply:os.getcwd []", "line 1: .* tag .*python/object"),
        ("sample_rate: 24000", "sample_rate: !ref <sample_rate>", "refers to itself"),
        ("sample_rate: 24000", f"{BOMB}sample_rate: *a9", "10,000 values"),
        ("sample_rate: 24000", "sample_rate: " + "[" * 3000 + "]" * 3000, "32 levels"),
        ("sample_rate: 24000", "sample_rate: !ref <a> + 1", "a product of those"),
        ("sample_rate: 24000", "#" * 300_000, "256 KiB"),
        ("sample_rate: 24000", "", "lacks the key 'sample_rate'"),
        ("sample_rate: 24000", "sample_rate: 22050", "22050.*sampling_rate"),
        ("ras_sampling", "my_sampling", "my_sampling"),
        ("CosyVoice3LM", "Qwen2LM", "not those of version 3"),
        ("depth: 2", "depth: 1000000", "depth"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_yaml_is_refused(folder, old, new, cause):
    edit(folder, old, new)
    with pytest.raises(InputError, match=f"cosyvoice3.yaml.*{cause}"):
        read_config(folder)


@pytest.mark.parametrize("name", ["llm.pt", "flow.pt", "hift.pt", "spk2info.pt"])
def test_a_cut_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-999])
    with pytest.raises(InputError, match=f"{name} is cut short"):
        npu_tts.load(folder, device="cpu")


@pytest.mark.parametrize("name", ["flow.pt", "spk2info.pt"])
def test_a_file_with_code_is_refused(folder, name):
    torch.save({"x": shutil.rmtree}, folder / name)
    with pytest.raises(InputError, match=f"{name} holds more than tensors"):
        check_tensors(folder)


def test_a_fine_tune_as_training_saves_it(folder, caplog):
    config, hift = read_config(folder), torch.load(folder / "hift.pt")
    trained = {f"generator.{name}": each for name, each in hift.items()} | {"discriminator.w": torch.ones(1)}
    torch.save(trained | {"epoch": 3, "step": 9}, folder / "hift.pt")
    torch.save(torch.load(folder / "llm.pt") | {"epoch": 3, "step": 9}, folder / "llm.pt")
    check_tensors(folder)
    assert torch.equal(
        tensors.open_hift(folder, config)("conv_pre.weight_g"), hift["conv_pre.parametrizations.weight.original0"]
    )
    assert not caplog.records


def test_a_missing_clip(folder, tmp_path):
    (folder / "spk2info.pt").unlink()
    with pytest.raises(InputError, match="needs a clip to clone: give ref_audio"):
        prepare(CosyFrontend(folder), Request("Hello."))
    with pytest.raises(InputError, match=r"gone\.wav"):
        prepare(CosyFrontend(folder), Request("Hello.", ref_audio=tmp_path / "gone.wav"))


def test_a_clip_may_last_30_seconds(frontends, tmp_path):
    longest = prepare(frontends[2], Request("Hi.", ref_audio=write_clip(tmp_path / "a.wav", 30, 8000)))
    assert longest.tokens.shape == (750,) and longest.mel.shape == (1500, 80) and longest.most_frames == 1298
    with pytest.raises(InputError, match=r"lasts 30\.10 s, and CosyVoice takes at most 30 s"):
        prepare(frontends[2], Request("Hi.", ref_audio=write_clip(tmp_path / "b.wav", 30.1, 8000)))


def test_the_onnx_models_are_needed_only_for_a_new_clip(folder, clip, monkeypatch):
    saved = CosyFrontend(folder).clips.whole(npu_tts.engine.audio.read_clip(clip))
    (folder / "campplus.onnx").write_bytes((folder / "campplus.onnx").read_bytes()[:99])
    with pytest.raises(InputError, match=r"campplus\.onnx is cut short"):
        prepare(CosyFrontend(folder), Request("Hi.", ref_audio=clip))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"npu-tts\[cosyvoice\]"):
        prepare(frontend := CosyFrontend(folder), Request("Hi.", ref_audio=clip))
    assert prepare(frontend, Request("Hi.", ref_audio=saved)).tokens.tolist() == saved.arrays["tokens"][:25].tolist()
    with pytest.raises(InputError, match="tokens of an encoded clip must be 1 to 750 whole numbers from 0 to 242"):
        prepare(frontend, Request("Hi.", ref_audio=EncodedClip({**saved.arrays, "tokens": np.array([243])})))


def test_a_broken_speaker_is_named(folder):
    torch.save({"x": {"embedding": torch.ones(1, 7)}}, folder / "spk2info.pt")
    with pytest.raises(InputError, match=r"speaker of 'x' in .*spk2info\.pt must be 192"):
        CosyFrontend(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"voice": "nobody"}, "no voice 'nobody'. Its saved speakers are: ada, bo"),
        ({"voice": "bo", "ref_audio": "clip"}, "each set the voice"),
        ({"ref_text": "Hm."}, "needs its reference audio"),
        ({"top_k": 0}, "always samples with a top_k"),
        ({"repetition_penalty": 1.1}, "has no option repetition_penalty"),
        ({"causal": "yes"}, "causal must be true or false"),
    ],
)
def test_a_wrong_request_is_refused(frontends, clip, settings, cause):
    with pytest.raises(InputError, match=cause):
        prepare(frontends[3], Request.of("Hi.", **settings | ({"ref_audio": clip} if "ref_audio" in settings else {})))


@pytest.mark.parametrize(
    ("version", "text", "settings", "read", "continues"),
    [
        (2, "It is 21", {"ref_text": "Hm"}, "Hm.It is twenty one.", True),
        (2, "你 好", {"instruct": "Shout"}, "Shout<|endofprompt|>你好。", False),
        (3, "Hi.", {"ref_text": "Hm."}, f"{SYSTEM}<|endofprompt|>Hm.Hi.", True),
        (3, "Hi.", {"ref_text": "Mine<|endofprompt|>Hm"}, "Mine<|endofprompt|>HmHi.", True),
        (3, "Hi.", {"ref_text": "Hm.", "cross_lingual": True}, f"{SYSTEM}<|endofprompt|>Hi.", False),
        (3, "Hi.", {"ref_text": "Hm.", "instruct": "Shout."}, f"{SYSTEM} Shout.<|endofprompt|>Hi.", False),
        (3, "Mine<|endofprompt|>[AA1]", {}, "Mine<|endofprompt|>[AA1]", False),
    ],
)
def test_what_the_language_model_reads(frontends, clip, version, text, settings, read, continues):
    prompt = prepare(frontends[version], Request.of(text, ref_audio=clip, **settings))
    assert (prompt.text, prompt.continues) == (frontends[version]._encode(read), continues)


def test_a_long_text_is_spoken_in_passes_of_80_tokens(frontends):
    prompts = plan(frontends[2], Request("This sentence has thirty-five bytes. " * 5, voice="bo"), 4096).prompts
    assert [len(prompt.text) for prompt in prompts] == [73, 73, 36]
