"""Random checkpoints against the published files, and the loader against damaged ones."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import npu_tts
from npu_tts import InputError
from npu_tts.models import checkpoint as files
from npu_tts.models import make_checkpoint
from npu_tts.models.qwen3_tts import tensors
from npu_tts.models.qwen3_tts.config import parse, read_config
from npu_tts.models.qwen3_tts.releases import RELEASES, config_files
from tests.support import NPU_TTS, assert_same_audio, run, shared_data

CONFIGS = ("config.json", "speech_tokenizer/config.json", "generation_config.json")


def assert_within(ours, published, path):
    if isinstance(ours, dict):
        for key, value in ours.items():
            assert_within(value, published[key], f"{path}/{key}")
    else:
        assert ours == published, path


@pytest.mark.parametrize("name", RELEASES)
def test_real_size_configs_are_the_published_ones(name):
    folder, ours = shared_data(f"model-configs/{name}"), config_files(name, "real")
    for path, content in ours.items():
        assert_within(content, json.loads((folder / path).read_text()), path)
    published, mine = read_config(folder), parse(*(ours[path] for path in CONFIGS))
    assert vars(published) | {"codec": None} == vars(mine) | {"codec": None}
    assert list(published.voices) == list(mine.voices)


def test_every_published_tensor_is_accounted_for():
    folder = shared_data("model-configs/Qwen3-TTS-12Hz-1.7B-VoiceDesign")
    config = read_config(folder)
    for path, ours in (("", tensors.model_tensors(config)), ("speech_tokenizer", tensors.codec_tensors(config.codec))):
        published = json.loads((folder / path / "keys.json").read_text())
        assert ours == {name: tuple(shape) for name, (_, shape) in published.items()}


@pytest.mark.heavy
def test_the_reference_models_have_exactly_our_tensors(checkpoint):
    from qwen_tts import Qwen3TTSModel

    folder = checkpoint("base-1b7")
    theirs = Qwen3TTSModel.from_pretrained(folder).model
    for path, module in ((tensors.MODEL_FILE, theirs), (tensors.CODEC_FILE, theirs.speech_tokenizer.model)):
        ours = load_file(folder / path)
        assert ours.keys() == module.state_dict().keys()
        assert all(torch.equal(ours[name].float(), tensor.float()) for name, tensor in module.state_dict().items())
        assert all(t.float().std() > 0 for name, t in ours.items() if t.numel() > 1), "a constant tensor hides faults"


@pytest.mark.heavy
def test_inference_reads_every_tensor_but_the_two_for_training(checkpoint, clip, monkeypatch):
    folder, seen, read = checkpoint("base-1b7"), set(), files.Weights.__call__
    monkeypatch.setattr(files.Weights, "__call__", lambda self, name: seen.add(name) or read(self, name))
    npu_tts.load(folder, batch_size=1, max_length=256).speak("Hi", ref_audio=clip, ref_text="A", max_frames=1)
    stored = {name for path in (tensors.MODEL_FILE, tensors.CODEC_FILE) for name in load_file(folder / path)}
    assert stored - seen == {f"decoder.quantizer.rvq_{part}.input_proj.weight" for part in ("first", "rest")}


@pytest.mark.heavy
def test_a_seed_gives_the_same_files(checkpoint, tmp_path):
    done = run(*NPU_TTS, "make-checkpoint", "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice", tmp_path / "same", "--frames", 90)
    assert done.stdout.strip() == str(tmp_path / "same")
    make_checkpoint("qwen-customvoice", tmp_path / "other", seed=1, frames=90)
    for path in (tensors.MODEL_FILE, tensors.CODEC_FILE):
        same, other = ((tmp_path / name / path).read_bytes() for name in ("same", "other"))
        assert same == (checkpoint(codebooks=16) / path).read_bytes() != other


def test_make_checkpoint_overwrites_nothing_and_lists_the_releases(tmp_path):
    with pytest.raises(InputError, match=r"Unknown release 'gpt'.*1\.7B-VoiceDesign"):
        make_checkpoint("gpt", tmp_path)
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        make_checkpoint("qwen-base", tmp_path)


def edit_tensors(change):
    def edit(path):
        weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(weights)
        save_file(weights, path)

    return edit


def edit_text(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", edit_tensors(lambda w: w.pop("talker.model.norm.weight")), "lacks talker.model.norm"),
        ("model.safetensors", edit_tensors(lambda w: w.update({"a.lora_A": torch.ones(1)})), "was not merged"),
        ("model.safetensors", edit_tensors(lambda w: w.update({"a.weight_scale": torch.ones(1)})), "is quantised"),
        ("config.json", edit_text('"attention_bias": false', '"attention_bias": true'), "attention_bias"),
        ("model.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-9]), "cut short"),
        ("model.safetensors", lambda p: p.write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
        ("speech_tokenizer/model.safetensors", lambda p: p.unlink(), "is missing"),
        ("config.json", edit_text('"intermediate_size": 256', '"intermediate_size": 64'), "misshapen"),
        ("config.json", edit_text('"codec_bos_id"', '"other"'), "lack the key 'codec_bos_id'"),
        ("config.json", edit_text("12hz", "25hz"), "a model that npu-tts lacks"),
        ("config.json", lambda p: p.write_text("{"), "not valid JSON"),
        ("config.json", lambda p: p.write_text("[" * 100_000), "not valid JSON"),
        ("merges.txt", lambda p: p.write_text("no such merge"), "does not fit its vocab.json"),
    ],
)
@pytest.mark.heavy
def test_a_damaged_folder_is_refused_with_the_cause(checkpoint, tmp_path, name, damage, message):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    damage(folder / name)
    with pytest.raises(InputError, match=message):
        npu_tts.load(folder, batch_size=1, max_length=256)


@pytest.mark.heavy
def test_a_folder_saved_on_windows_speaks_the_same(checkpoint, on_cpu, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    for name in (*CONFIGS, "vocab.json", "merges.txt"):
        (folder / name).write_text((folder / name).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    request = npu_tts.Request("你好 the user", seed=1, max_frames=3)
    assert_same_audio(
        npu_tts.load(folder, device="cpu", batch_size=1).speak(request).audio, on_cpu().speak(request).audio
    )


def test_a_hub_id_goes_to_the_hub(checkpoint, monkeypatch):
    with pytest.raises(InputError, match="could not be downloaded from Hugging Face"):
        files.locate("Qwen/not-in-the-cache")  # the tests run offline
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, revision: {"Qwen/x": str(checkpoint())}[name])
    assert files.locate("Qwen/x") == checkpoint()
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    with pytest.raises(InputError, match="could not be downloaded from ModelScope"):
        files.locate("Qwen/x")
