"""The ways to name a voice, and what is said of files that are none. `doctor` and the loader must agree."""

import json
import shutil
import sys

import onnx
import pytest
from onnx import TensorProto, helper

import npu_tts
from npu_tts.config import models
from npu_tts.doctor import model as doctor
from npu_tts.models.checkpoint import locate
from npu_tts.models.piper.frontend import PiperFrontend
from tests.support import NPU_TTS, piper_voice, run

HUB_ID = "rhasspy/piper-voices:en_US-ljspeech-medium"


@pytest.fixture
def voice(tmp_path):
    """A copy, as v.onnx."""
    shutil.copy(f"{piper_voice()}.json", tmp_path / "v.onnx.json")
    return shutil.copy(piper_voice(), tmp_path / "v.onnx")


def edit_json(file, **changes):
    path = file.with_name("v.onnx.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def another_model(file):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    onnx.save(helper.make_model(helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", [x], [y])), file)


def another_vits(file):
    """With one more convolution, as MeloTTS has for its BERT features."""
    model = onnx.load(file)
    model.graph.initializer.append(helper.make_tensor("enc_p.bert_proj.weight", TensorProto.FLOAT, [1, 1, 1], [1]))
    model.graph.node.append(helper.make_node("Conv", ["input", "enc_p.bert_proj.weight"], ["more"]))
    onnx.save(model, file)


def cut(size):
    return lambda file: file.write_bytes(file.read_bytes()[:size])


def second_voice(file):
    shutil.copy(f"{file}.json", file.with_name("w.onnx.json"))


def test_a_file_its_folder_and_its_hub_id_are_one_voice():
    file = piper_voice()
    assert locate(HUB_ID) == models.path_of(HUB_ID) == locate(file) == file
    for name in (HUB_ID, str(file), str(file.parent), "en_US-ljspeech-medium"):
        assert models.find(name) == models.find(HUB_ID)
    for name in (HUB_ID, str(file.parent)):
        assert [check.status for check in doctor.checks(name)] == ["ok"]


def test_a_voice_that_is_not_downloaded_still_gets_a_config():
    name = "rhasspy/piper-voices:de_DE-thorsten-high"
    resolved = run(*NPU_TTS, "config", "resolve", name).stdout
    assert "pipeline: npu_tts_piper" in resolved and f"vllm serve {name} --omni" in resolved
    assert [check.status for check in doctor.checks(name)] == ["note"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rhasspy/piper-voices", "holds many models. Name one of them, as in rhasspy/piper-voices:"),
        ("rhasspy/piper-voices:en_US-nobody-low", "no model called en_US-nobody-low"),
        ("rhasspy/piper-voices:*", r"no model called \*"),
        ("./missing.onnx", "nor a model file that exists"),
    ],
)
def test_a_wrong_name(name, message):
    piper_voice()
    with pytest.raises(npu_tts.InputError, match=message):
        locate(name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        *((cut(size), "cut short or damaged") for size in (0, 2, 30_000_000, -4)),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda file: file.write_text("<!DOCTYPE html><html></html>"), "cut short or damaged"),
        (lambda file: file.unlink(), r"v\.onnx is missing"),
        (lambda file: file.with_name("v.onnx.json").unlink(), r"v\.onnx\.json is missing"),
        (lambda file: file.with_name("v.onnx.json").write_text('{"audio": '), "not valid JSON"),
        (another_model, "not a Piper voice .*: its inputs are x"),
        (another_vits, "the unknown layer enc_p.bert_proj"),
        (second_voice, r"holds 2 voices \(v.onnx, w.onnx\)"),
        (lambda file: edit_json(file, audio={"sample_rate": "high"}), r"does not describe .*audio\.sample_rate"),
        (lambda file: edit_json(file, phoneme_id_map={"a": [1]}), r"lacks '\^'"),
        (lambda file: edit_json(file, phoneme_id_map={mark: [256] for mark in "^_$"}), "has the id 256"),
        (lambda file: edit_json(file, num_speakers=4), "1 speakers, not 4"),
        (lambda file: edit_json(file, speaker_id_map={"ann": 1}), "rules out"),
    ],
)
def test_files_that_are_no_voice(voice, damage, message):
    damage(voice)
    with pytest.raises(npu_tts.InputError, match=message) as refusal:
        npu_tts.load(voice.parent, device="cpu")
    assert [(check.status, check.message) for check in doctor.checks(str(voice.parent))] == [
        ("error", str(refusal.value))
    ]


def test_json_as_an_editor_saves_it(voice):
    want = PiperFrontend(voice).prepare(npu_tts.Request("Hello.", seed=0))
    described = voice.with_name("v.onnx.json")
    described.write_bytes(described.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert PiperFrontend(voice).prepare(npu_tts.Request("Hello.", seed=0)) == want


def test_onnx_files_beside_another_models_config_are_not_voices(tmp_path):
    another_model(tmp_path / "speaker.onnx")
    (tmp_path / "config.json").write_text('{"model_type": "other"}')
    assert models.find(str(tmp_path)) is None


@pytest.mark.parametrize("package", ["piper", "onnx"])
def test_without_the_extra_the_error_gives_the_command(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(npu_tts.InputError, match=r'pip install "npu-tts\[piper\]"'):
        npu_tts.load(piper_voice(), device="cpu")
    assert [check.status for check in doctor.checks(str(piper_voice()))] == ["error"]
