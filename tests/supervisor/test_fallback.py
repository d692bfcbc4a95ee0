"""The config that the second try really runs: the supervisor's arguments, completed as the plugin completes them."""

import json

import pytest
import yaml

from npu_tts.config import models
from npu_tts.config.document import parse
from npu_tts.config.omni import Flags, Overrides, deployment
from npu_tts.config.omni.startup import Startup
from npu_tts.errors import NpuTtsError
from npu_tts.supervisor import arguments, preflight
from npu_tts.supervisor.fallback import Fallback
from tests.config.samples import A2, QWEN, VOXCPM2, deploy_text, legacy_text

ACCESS = {"allowed_media_domains": ["a.example"], "allowed_local_media_path": "/clips", "revision": "v2"}


@pytest.fixture
def second_try(tmp_path, monkeypatch):
    def run(text, *args, model=QWEN.hub_id, release=30):
        monkeypatch.setattr(preflight, "release", lambda: release)
        if text:
            (tmp_path / "my.yaml").write_text(text)
            args = "--stage-configs-path" if release < 20 else "--deploy-config", str(tmp_path / "my.yaml"), *args
        args, overrides = Fallback.of(model, list(args)).prepare(Overrides(), tmp_path)
        settings = arguments.settings_of(args)
        flags, folder = Flags.among(arguments.typed(settings)), models.path_of(model)
        result = Startup.of(models.find(model), settings, overrides).config(A2, release, flags, folder)
        return result.ours, list(deployment.load(parse(json.dumps(result.config), "served"), release).stages.values())

    return run


def voxcpm2_folder(folder, **tokenizer):
    folder.mkdir()
    (folder / "config.json").write_text('{"architecture": "voxcpm2"}')
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return str(folder)


def test_all_but_the_tuning_is_carried_to_the_stock_stages(second_try):
    tuning = {"max_num_seqs": 99, "devices": "3", "hf_overrides": {"int8": True}}
    top = {"custom_voice_dir": "/voices", "dtype": "float16"}
    ours, (talker, vocoder) = second_try(
        deploy_text(stock=False, talker=ACCESS | tuning, top=top, sampling={"top_k": 7})
    )
    assert not ours and talker.pick(ACCESS) == ACCESS and vocoder["revision"] == "v2"
    assert (talker["custom_voice_dir"], talker["default_sampling_params"]["top_k"]) == ("/voices", 7)
    assert (talker["max_num_seqs"], talker["dtype"], talker["devices"], vocoder["devices"]) == (
        16,
        "bfloat16",
        "3",
        "3",
    )
    assert "hf_overrides" not in talker and "worker_cls" not in talker


def test_devices_that_only_the_server_can_read_are_kept(second_try):
    assert (
        second_try("stages: [{stage_id: 0, devices: '${oc.env:CARD}'}]", model=VOXCPM2.hub_id)[1][0]["devices"]
        == "${oc.env:CARD}"
    )


def test_a_length_for_our_slots_does_not_reach_stocks_vocoder(tmp_path):
    args, _ = Fallback.of(QWEN.hub_id, ["--max-model-len", "512", "--max-num-seqs", "1"]).prepare(Overrides(), tmp_path)
    assert args == ["--max-num-seqs", "1", "--no-trust-remote-code"]


def test_an_old_file_keeps_its_settings_too(second_try):
    _, (talker, _) = second_try(legacy_text(talker=ACCESS | {"enforce_eager": False}), release=18)
    assert talker.pick(ACCESS) == ACCESS and talker["enforce_eager"] is True


@pytest.mark.parametrize(
    ("text", "args", "trusts"),
    [
        (None, [], False),
        ("dtype: bfloat16", [], False),
        ("trust_remote_code: false", [], False),
        ("trust_remote_code: true", [], True),
        ("stages: [{stage_id: 0, trust_remote_code: true}]", [], True),
        (None, ["--trust-remote-code"], True),
    ],
)
def test_remote_code_is_trusted_only_if_it_was(second_try, text, args, trusts):
    assert [stage["trust_remote_code"] for stage in second_try(text, *args)[1]] == [trusts, trusts]


def test_a_lora_goes_on_under_stocks_name_or_on_our_plain_path(second_try, tmp_path):
    talker = {"hf_overrides": {"lora": str(tmp_path)}}
    text = deploy_text(model=VOXCPM2, stock=False, talker=talker)
    ours, (stage,) = second_try(text, model=VOXCPM2.hub_id)
    assert (ours, stage["hf_overrides"]) == (False, {"voxcpm2_runtime_config": {"startup_lora_path": str(tmp_path)}})
    for ours, (stage,) in (
        second_try(text, model=VOXCPM2.hub_id, release=28),
        second_try(None, "--hf-overrides.lora", str(tmp_path)),
    ):
        assert ours and stage["hf_overrides"] == {
            "chunk_frames": 8,
            "graphs": False,
            "fused": False,
            "lora": str(tmp_path),
        }


def test_a_checkpoints_own_code_keeps_it_from_the_stock_stages(second_try, tmp_path):
    """Stock's adapter opens the tokenizer with trust_remote_code=True, whatever the config says."""
    folder = voxcpm2_folder(tmp_path / "model", auto_map={"AutoTokenizer": ["theirs.Tokenizer", None]})
    ours, (stage,) = second_try(None, model=folder)
    assert ours and not stage["trust_remote_code"] and stage["hf_overrides"]["graphs"] is False
    assert not second_try(None, "--trust-remote-code", model=folder)[0]
    with pytest.raises(NpuTtsError, match="needs --trust-remote-code"):
        second_try(None, model=folder, release=24)


def test_an_adapter_in_the_checkpoints_folder_is_not_left_behind(second_try, tmp_path):
    folder = voxcpm2_folder(tmp_path / "model")
    (tmp_path / "model" / "lora_weights.safetensors").touch()
    _, (stage,) = second_try(None, model=folder)
    assert stage["hf_overrides"] == {"voxcpm2_runtime_config": {"startup_lora_path": folder}}
    with pytest.raises(NpuTtsError, match=r"would drop the adapter .*lora_weights\.safetensors"):
        second_try(None, model=folder, release=24)


def test_a_file_that_vllms_own_file_names_is_set_aside_too(second_try, tmp_path):
    (tmp_path / "tuned.yaml").write_text("stages: [{stage_id: 0, max_num_seqs: 99}]")
    (tmp_path / "args.yaml").write_text(yaml.safe_dump({"deploy-config": str(tmp_path / "tuned.yaml")}))
    assert second_try(None, "--config", str(tmp_path / "args.yaml"))[1][0]["max_num_seqs"] == 16


def test_what_cannot_be_carried_over_is_a_failure(second_try, monkeypatch):
    with pytest.raises(NpuTtsError, match=r"cannot be carried over: .*duplicate key"):
        second_try("custom_voice_dir: a\ncustom_voice_dir: b")
    monkeypatch.setenv("NPU_TTS_DISABLE", "1")
    with pytest.raises(NpuTtsError, match="would lose your config file"):
        second_try("custom_voice_dir: a")


def test_the_servers_dictionary_keeps_it_on_our_plain_path(second_try, monkeypatch):
    assert not second_try("")[0]
    monkeypatch.setenv("NPU_TTS_DICTIONARY", "words.tsv")
    assert second_try("")[0]
