"""Folders as they are released, fine-tuned, saved anew or half downloaded. `doctor` and the loader must agree."""

import hashlib
import json
import pkgutil
import re
import runpy
import shutil
import sys
import types

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import npu_tts
from npu_tts import InputError, Request
from npu_tts.config import models
from npu_tts.doctor import model as doctor
from npu_tts.engine.synthesizer import prepare
from npu_tts.models.families import frontend_of
from npu_tts.models.spark_tts import releases as spark
from npu_tts.models.voxcpm.releases import RELEASES, config_file
from npu_tts.platform import releases
from tests.support import assert_same_audio, run, shared_data

SMALL = {"device": "cpu", "batch_size": 1, "max_length": 256}
REQUEST = Request("Hi 你好", seed=1, max_frames=2)

# From other projects' download manifests, less README.md and pictures. VoxCPM-0.5B is from its loader.
_VOX = "config.json audiovae.pth tokenizer.json tokenizer_config.json special_tokens_map.json"
LISTINGS = {
    "base": "config.json generation_config.json merges.txt model.safetensors preprocessor_config.json vocab.json "
    "speech_tokenizer/{config.json,configuration.json,model.safetensors,preprocessor_config.json} "
    "tokenizer_config.json",
    "voxcpm-0.5b": f"{_VOX} pytorch_model.bin",
    "voxcpm-1.5": f"{_VOX} model.safetensors",
    "voxcpm2": f"{_VOX} model.safetensors tokenization_voxcpm2.py",
    "spark-tts": "config.yaml BiCodec/{config.yaml,model.safetensors} LLM/{added_tokens.json,config.json,merges.txt} "
    "LLM/{model.safetensors,special_tokens_map.json,tokenizer.json,tokenizer_config.json,vocab.json} "
    "wav2vec2-large-xlsr-53/{config.json,preprocessor_config.json,pytorch_model.bin}",
}


@pytest.mark.parametrize("name", LISTINGS)
def test_a_random_checkpoint_has_the_files_of_its_release(checkpoint, name):
    groups = (word.rstrip("}").rpartition("{") for word in LISTINGS[name].split())
    found = {str(file.relative_to(checkpoint(name))) for file in checkpoint(name).rglob("*") if file.is_file()}
    assert found == {folder + file for folder, _, files in groups for file in files.split(",")}


def keys(config):
    inner = {f"{key}/{below}" for key, value in config.items() if isinstance(value, dict) for below in keys(value)}
    return inner | set(config)


@pytest.mark.parametrize("name", RELEASES)
def test_voxcpms_config_has_the_keys_of_its_release(name):
    assert keys(config_file(name, "real")) == keys(
        json.loads(shared_data(f"model-configs/{name}/config.json").read_text())
    )


def test_qwen3_tts_codec_config_has_the_keys_of_its_release(checkpoint):
    ours, published = checkpoint("base"), shared_data("model-configs/Qwen3-TTS-12Hz-0.6B-Base")
    for name in ("speech_tokenizer/config.json", "speech_tokenizer/preprocessor_config.json", "generation_config.json"):
        assert keys(json.loads((ours / name).read_text())) == keys(json.loads((published / name).read_text()))


def test_spark_tts_config_has_the_published_hash():
    text = json.dumps(spark.language("real"), indent=2, sort_keys=True)
    assert hashlib.sha256(text.encode()).hexdigest().startswith("a08401458b097cceb08bc40b26ec799b")


def edit_json(path, change):
    change(content := json.loads(path.read_bytes()))
    path.write_text(json.dumps(content))


def resave(path, name=None, shards=1, drop="^$", **extra):
    """As transformers would, under another name or in shards."""
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items() if not re.match(drop, key)} | extra
    path.unlink()
    path = path.with_name(name or path.name)
    homes = {
        key: f"{path.stem}-{i % shards}{path.suffix}" if shards > 1 else path.name for i, key in enumerate(tensors)
    }
    for home in set(homes.values()):
        part = {key: tensor for key, tensor in tensors.items() if homes[key] == home}
        (save_file if path.suffix == ".safetensors" else torch.save)(part, path.with_name(home))
    if shards > 1:
        path.with_name(f"{path.name}.index.json").write_text(json.dumps({"weight_map": homes}))


def qwen_in_shards(folder):
    resave(folder / "model.safetensors", shards=3, leftover=torch.ones(1))
    resave(folder / "speech_tokenizer/model.safetensors", "pytorch_model.bin", shards=2, drop=r"encoder\.")


def qwen_by_transformers_5(folder):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    for name in ("vocab.json", "merges.txt"):
        (folder / name).unlink()

    def move_theta(config):
        config["talker_config"]["rope_parameters"] = {"rope_theta": config["talker_config"].pop("rope_theta")}

    edit_json(folder / "config.json", move_theta)


def voxcpm_saved_whole(folder):
    resave(folder / "model.safetensors", **{"audio_vae.decoder.model.0.bias": torch.ones(1)})
    edit_json(folder / "config.json", lambda config: config.pop("architecture"))


def spark_as_a_pickle_with_a_slow_tokenizer(folder):
    head = load_file(folder / "LLM/model.safetensors")["model.embed_tokens.weight"].clone()
    resave(folder / "LLM/model.safetensors", "pytorch_model.bin", 2, "model.embed", **{"lm_head.weight": head})
    resave(folder / "BiCodec/model.safetensors", drop="postnet")
    (folder / "LLM/tokenizer.json").unlink()


def statuses(name, deadline=None):
    return [check.status for check in doctor.checks(str(name), deadline)]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("customvoice", qwen_in_shards),
        ("customvoice", qwen_by_transformers_5),
        ("voxcpm-1.5", voxcpm_saved_whole),
        ("spark-tts", spark_as_a_pickle_with_a_slow_tokenizer),
    ],
)
@pytest.mark.heavy
def test_what_the_reference_loader_takes_speaks_the_same(checkpoint, on_cpu, tmp_path, name, change):
    change(folder := shutil.copytree(checkpoint(name), tmp_path / "model"))
    assert_same_audio(npu_tts.load(folder, **SMALL).speak(REQUEST).audio, on_cpu(name).speak(REQUEST).audio)
    assert statuses(folder) == ["ok"]
    pkgutil.resolve_name(models.at(folder).port.check_tensors)(folder)  # what doctor's child runs
    for shard in [*folder.glob("model-1.*"), *folder.glob("LLM/pytorch_model-1.*")]:
        shard.write_bytes(shard.read_bytes()[:-9])
        assert [check.facts["file"] for check in doctor.checks(str(folder))] == [str(shard)]
        with pytest.raises(InputError, match=f"{shard.name} is cut short"):
            npu_tts.load(folder, **SMALL)


@pytest.mark.heavy
def test_a_fine_tune_that_kept_its_speaker_encoder_and_added_a_tag(checkpoint, tmp_path):
    from qwen_tts import Qwen3TTSModel

    folder = shutil.copytree(checkpoint("base"), tmp_path / "model")
    run(sys.executable, shared_data("reported-faults/keep_speaker_encoder.py"), folder)
    markers = {number: {"content": f"<marker{number}>", "special": True} for number in range(151_646, 151_676)}
    added = markers | {151_676: {"content": "[laugh]", "special": True}}
    edit_json(folder / "tokenizer_config.json", lambda config: config["added_tokens_decoder"].update(added))
    theirs = Qwen3TTSModel.from_pretrained(folder, dtype=torch.float32)
    greedy = {"do_sample": False, "subtalker_dosample": False, "max_new_tokens": 3}
    (wanted,), _ = theirs.generate_custom_voice("Hi [laugh] you", "narrator", **greedy)
    ours = npu_tts.load(folder, **SMALL)
    assert_same_audio(ours.speak("Hi [laugh] you", voice="narrator", greedy=True, max_frames=2).audio, wanted, 2e-3)
    assert ours.frontend.count_tokens("[laugh]") == 1 < ours.frontend.count_tokens("<marker151675>")


@pytest.mark.heavy
def test_doctor_refuses_the_tensors_that_the_loader_refuses(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("voxcpm2"), tmp_path / "model")
    resave(folder / "model.safetensors", drop="stop_head")
    with pytest.raises(InputError, match="lacks stop_head") as refusal:
        npu_tts.load(folder, **SMALL)
    assert [(check.status, check.message) for check in doctor.checks(str(folder), 120)] == [
        ("error", str(refusal.value))
    ]


def test_pickles_are_refused_before_torch_2_10(checkpoint, clip, monkeypatch):
    folders = [checkpoint(name) for name in ("voxcpm2", "spark-tts", "customvoice")]
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    monkeypatch.setattr(releases, "installed", lambda package: "2.9.1+cpu")
    monkeypatch.setattr(torch, "load", lambda *args, **settings: pytest.fail("a pickle was opened"))
    with pytest.raises(InputError, match=r"audiovae\.pth is a pickle.*2\.10"):
        npu_tts.load(folders[0], **SMALL)
    with pytest.raises(InputError, match=r"xlsr-53/pytorch_model\.bin is a pickle"):
        prepare(frontend_of(folders[1], {}), Request("Hi", ref_audio=clip, ref_text="Hm."))
    assert [statuses(folder) for folder in folders] == [["error"], ["ok"], ["ok"]]


def test_cloning_with_qwen3_tts_needs_no_transformers(checkpoint, on_cpu, clip, monkeypatch):
    """Its Mimi has other modules and other names for its tensors from 5.27 on."""
    request = Request("Hi", ref_audio=clip, ref_text="Hm.")
    wanted = prepare(on_cpu("base").frontend, request).ref_codes
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert prepare(frontend_of(checkpoint("base"), {}), request).ref_codes == wanted


@pytest.mark.parametrize(
    ("name", "lost"), [("base", "model.safetensors"), ("spark-salt", "*token*"), ("spark-tts", "LLM/*token*")]
)
def test_a_download_that_can_be_resumed_is_no_error(checkpoint, tmp_path, monkeypatch, name, lost):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot = shutil.copytree(checkpoint(name), tmp_path / "models--me--tuned/snapshots" / ("0" * 40))
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    assert statuses("me/tuned") == ["ok"]
    for file in snapshot.glob(lost):
        file.unlink()
    assert statuses("me/tuned") == ["warning"]
    assert (models.find("me/tuned") is None) == (name != "base"), "Spark-TTS is known only by its tokenizer"
    if name == "base":
        assert statuses(snapshot) == ["error"]
        (snapshot / "vocab.json").write_text("{")
        assert statuses("me/tuned") == ["warning", "error"], "no download mends a file that is there"


@pytest.mark.parametrize("imported", [False, True])
def test_a_modelscope_id_is_found_in_its_cache(checkpoint, tmp_path, monkeypatch, imported):
    client = f"""
def snapshot_download(model_id, revision=None, local_files_only=False):
    return {{("me/tuned", None, True): {str(checkpoint("base"))!r}}}[model_id, revision, local_files_only]
"""
    (tmp_path / "modelscope.py").write_text(client)
    monkeypatch.syspath_prepend(tmp_path)
    if imported:
        monkeypatch.setitem(sys.modules, "modelscope", types.SimpleNamespace(**runpy.run_module("modelscope")))
    assert models.find("me/tuned") is None
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "true")
    assert (models.find("me/tuned").needs, statuses("me/tuned")) == ("ref_audio", ["ok"])
    assert (models.find("me/other"), models.find("me/tuned", "v2"), statuses("me/other")) == (None, None, ["note"])
    assert ("modelscope" in sys.modules) == imported, "the real client would bring torch into the supervisor"
