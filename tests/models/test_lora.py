"""Adapters that are merged at load, against the reference implementation and PEFT with the adapter switched on."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import npu_tts
from npu_tts import InputError
from npu_tts.doctor import model as doctor
from npu_tts.models import language
from npu_tts.models.lora import find_adapter
from npu_tts.models.qwen3_tts import tensors as qwen
from npu_tts.models.qwen3_tts.config import read_config as qwen_config
from npu_tts.models.voxcpm import tensors as vox
from npu_tts.models.voxcpm.config import read_config as vox_config
from tests.support import assert_same_audio, clear_of_ties, differ

pytestmark = pytest.mark.heavy

SMALL = {"device": "cpu", "batch_size": 1, "max_length": 256}
LAYER = "base_lm.layers.1.self_attn.q_proj"


@torch.no_grad()
def train(model, size=0.05):
    """A fresh adapter changes nothing, so move every tensor that training would."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        if "lora_" in name or (hasattr(model, "peft_config") and tensor.requires_grad):
            tensor += size * torch.randn(tensor.shape, generator=generator)


def with_peft(model, folder, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)).eval()
    train(wrapped)
    wrapped.save_pretrained(folder)
    return wrapped


@pytest.fixture(scope="module")
def vox_tuned(checkpoint, tmp_path_factory):
    """The reference model with an adapter on each group of layers, and that adapter as their trainer saves it."""
    from voxcpm import VoxCPM
    from voxcpm.model import voxcpm2

    folder, targets = tmp_path_factory.mktemp("lora"), ["q_proj", "v_proj", "down_proj"]
    groups = dict.fromkeys(("enable_lm", "enable_dit", "enable_proj"), True)
    config = voxcpm2.LoRAConfig(r=4, alpha=6, target_modules_lm=targets, **groups)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(voxcpm2, "pick_runtime_dtype", lambda device, configured: "float32")
        theirs = VoxCPM(str(checkpoint("voxcpm2")), None, False, False, "cpu", config)
    train(theirs.tts_model)
    save_file(theirs.tts_model.get_lora_state_dict(), folder / "lora_weights.safetensors")
    (folder / "lora_config.json").write_text(json.dumps({"base_model": "x", "lora_config": config.model_dump()}))
    return theirs, folder


def test_voxcpm_speaks_as_the_reference_does_with_its_adapter(checkpoint, on_cpu, vox_tuned, tmp_path):
    theirs, adapter = vox_tuned
    model = npu_tts.load(checkpoint("voxcpm2"), lora=adapter, **SMALL)
    request, speech = clear_of_ties(model, npu_tts.Request("Hello there", seed=1, max_frames=4))
    torch.manual_seed(request.seed)
    assert_same_audio(speech.audio, theirs.generate("Hello there", max_len=4), 2e-3)
    assert differ(speech.audio, on_cpu("voxcpm2").speak(request).audio)
    assert json.loads(json.dumps(model.engine.facts()))["options"] == {"lora": str(adapter)}

    both = shutil.copytree(adapter, shutil.copytree(checkpoint("voxcpm2"), tmp_path / "both"), dirs_exist_ok=True)
    assert_same_audio(npu_tts.load(both, **SMALL).speak(request).audio, speech.audio)
    with pytest.raises(InputError, match="two adapters"):
        npu_tts.load(both, lora=adapter, **SMALL)
    (both / "lora_weights.safetensors").write_bytes(b"cut")
    assert [check.status for check in doctor.checks(str(both))] == ["error"]


def test_each_way_to_save_or_name_it_gives_the_same_weights(checkpoint, vox_tuned, tmp_path):
    folder, adapter = checkpoint("voxcpm2"), vox_tuned[1]
    compiled = {k.replace("base_lm.", "base_lm._orig_mod."): v for k, v in load_file(next(adapter.glob("*s"))).items()}
    torch.save({"state_dict": compiled}, tmp_path / "lora_weights.ckpt")
    (tmp_path / "lora_config.json").write_text((adapter / "lora_config.json").read_text(), "utf-8-sig")
    ways = adapter, adapter / "lora_weights.safetensors", adapter / "lora_config.json", tmp_path, None
    first, *others, plain = (vox.open_model(folder, vox_config(folder), way)(f"{LAYER}.weight") for way in ways)
    assert all(torch.equal(first, other) for other in others) and not torch.equal(first, plain.float())


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({"nowhere.lora_A": torch.ones(4, 4)}, {"target_proj_modules": None}, "changes nowhere, for which"),
        ({f"{LAYER}.lora_B": None}, {}, "lacks base_lm.*lora_B"),
        ({f"{LAYER}.lora_A": torch.ones(4, 7)}, {}, r"lora_A shaped \(4, 7\)"),
        ({f"{LAYER}.lora_A": torch.full((4, 192), torch.nan)}, {}, "not a finite weight"),
        ({f"{LAYER}.lora_E": torch.ones(4)}, {}, "lora_E, which npu-tts cannot merge"),
        ({}, {"r": 8}, "with lora_config.json takes"),
        ({}, {"alpha": None}, "a finite alpha"),
        ({}, {"enable_dit": False}, "its config leaves out"),
        ({}, {"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({}, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({}, {"use_qalora": True}, "use_qalora"),
        ({}, {"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({}, None, r"lora_config\.json is missing"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(checkpoint, vox_tuned, tmp_path, tensors, settings, cause):
    folder, adapter = checkpoint("voxcpm2"), vox_tuned[1]
    changed = load_file(adapter / "lora_weights.safetensors") | tensors
    save_file({k: v for k, v in changed.items() if v is not None}, tmp_path / "lora_weights.safetensors")
    if settings is not None:
        config = json.loads((adapter / "lora_config.json").read_text())["lora_config"] | settings
        (tmp_path / "lora_config.json").write_text(json.dumps({"lora_config": config}))
    with pytest.raises(InputError, match=cause):
        vox.open_model(folder, vox_config(folder), tmp_path)


def test_a_wrong_path_or_model_names_its_cause(checkpoint, vox_tuned, tmp_path):
    for model, lora, cause in (
        (checkpoint("voxcpm2"), tmp_path / "typo", "does not exist"),
        (checkpoint("voxcpm2"), tmp_path, "holds no adapter"),
        (checkpoint("voxcpm2"), "", "must be a path"),
        (checkpoint("voxcpm2"), True, "must be a path"),
        (checkpoint(), vox_tuned[1], "the model that it was trained on"),
        (vox_tuned[1], None, "is a LoRA adapter.*--lora"),
    ):
        with pytest.raises(InputError, match=cause):
            npu_tts.load(model, lora=lora, **SMALL)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    from transformers import Qwen2Config, Qwen2ForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    config = Qwen2Config(vocab_size=96, num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.2, **sizes)
    Qwen2ForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("tied"))
    return folder


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 1, "proj": 9}},
        {"use_dora": True},
        {"bias": "all", "lora_bias": True},
        {"modules_to_save": ["embed_tokens", "norm"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens", "up_proj"]},
        {"target_modules": ["lm_head"]},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_a_language_model_gives_pefts_logits(tied, tmp_path, settings):
    from transformers import AutoModelForCausalLM

    theirs = with_peft(AutoModelForCausalLM.from_pretrained(tied), tmp_path, **settings)
    read = language.open_weights(tied, language.read_config(tied), find_adapter(tmp_path))
    ids, plain = torch.arange(3, 40)[None], AutoModelForCausalLM.from_pretrained(tied)
    merged = torch.func.functional_call(plain, {name: read(name) for name in read.shapes}, ids, tie_weights=False)
    torch.testing.assert_close(merged.logits, theirs(ids).logits, atol=1e-4, rtol=0)
    assert (merged.logits - plain(ids).logits).abs().max() > 0.05

    wanted = theirs.generate(input_ids=ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
    ours = npu_tts.load_language_model(tied, lora=tmp_path, **SMALL)
    assert ours.generate(ids, max_new_tokens=12).tokens == wanted.tolist()


@pytest.mark.parametrize("part", [pytest.param("", marks=pytest.mark.slow), "talker", "talker.code_predictor"])
def test_qwen3_tts_takes_an_adapter_of_any_of_its_parts(checkpoint, on_cpu, tmp_path, part):
    """The predictor's layers have the names and the shapes of the talker's."""
    from qwen_tts import Qwen3TTSModel

    theirs = Qwen3TTSModel.from_pretrained(checkpoint(), dtype=torch.float32)
    wrapped = with_peft(theirs.model.get_submodule(part), tmp_path, target_modules=["v_proj", "up_proj"])
    if part == "talker":
        greedy = {"do_sample": False, "subtalker_dosample": False, "max_new_tokens": 4}
        (wanted,), _ = theirs.generate_custom_voice("Hi", "ryan", **greedy)
        request = npu_tts.Request("Hi", voice="ryan", greedy=True, max_frames=3)
        assert_same_audio(npu_tts.load(checkpoint(), lora=tmp_path, **SMALL).speak(request).audio, wanted, 2e-3)
        assert differ(on_cpu().speak(request).audio, wanted)
    wrapped.merge_and_unload()
    read = qwen.open_talker(checkpoint(), qwen_config(checkpoint()), str(tmp_path))
    for name, tensor in theirs.model.state_dict().items():
        torch.testing.assert_close(read(name).float(), tensor, atol=1e-6, rtol=0)


def test_spark_tts_with_an_adapter_is_a_fine_tune(checkpoint, tmp_path):
    """As unsloth's recipe saves the adapter, and then the merged model."""
    from transformers import AutoModelForCausalLM

    release, merged = checkpoint("spark-tts"), shutil.copytree(checkpoint("spark-salt"), tmp_path / "merged")
    base = AutoModelForCausalLM.from_pretrained(release / "LLM")
    with_peft(base, tmp_path / "lora", target_modules=["up_proj"]).merge_and_unload().save_pretrained(merged)
    request = npu_tts.Request("Hi", seed=1, max_frames=4)
    wanted = npu_tts.load(merged, **SMALL).speak(request).audio
    assert_same_audio(npu_tts.load(release, lora=tmp_path / "lora", **SMALL).speak(request).audio, wanted)
    assert differ(npu_tts.load(checkpoint("spark-salt"), **SMALL).speak(request).audio, wanted)
