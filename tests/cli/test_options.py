"""Each start-up option reaches `load`, the commands, the server's lint and the self-check's key from its one field."""

from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import npu_tts.engine
from npu_tts import InputError
from npu_tts.cli import cli
from npu_tts.options import OPTIONS, Options

FLAGS = "--device cpu --dtype fp16 --batch-size 3 --max-length 512 --chunk-frames 2 --lora a --flow-steps 4 --eager"
FLAGS += " --cache-positions 2048"
FLAGS += " --no-fused --no-triton --int8 --no-nz --stage-graphs --off swiglu --off rope --strict --no-self-check"
FLAGS += " --no-autotune --static-kernels"
CHOSEN = Options(
    device="cpu",
    dtype="fp16",
    batch_size=3,
    max_length=512,
    chunk_frames=2,
    cache_positions=2048,
    lora="a",
    flow_steps=4,
    graphs=False,
    fused=False,
    triton=False,
    int8=True,
    nz=False,
    autotune=False,
    static_kernels=True,
    stage_graphs=True,
    off=("rope", "swiglu"),
    strict=True,
    self_check=False,
)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    monkeypatch.delenv("NPU_TTS_SELF_CHECK")
    monkeypatch.delenv("NPU_TTS_AUTOTUNE")


def test_the_example_changes_every_option():
    assert all(getattr(CHOSEN, name) != getattr(Options(), name) for name in OPTIONS)


class Loaded(Exception):
    pass


@pytest.mark.parametrize("command", ["speak MODEL Hi -o a.wav", "bench MODEL", "verify MODEL", "profile record MODEL"])
def test_each_command_passes_each_option_on(command, checkpoint, monkeypatch, tmp_path):
    def stop(options):
        raise Loaded(options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(npu_tts.engine.loading, "with_defaults", stop)
    words = [str(checkpoint()) if word == "MODEL" else word for word in f"{command} {FLAGS}".split()]
    with pytest.raises(Loaded) as loaded:
        CliRunner().invoke(cli, words, catch_exceptions=False)
    # `profile record` first loads with whole graphs, to compare.
    want = CHOSEN if "profile" not in command else Options(**vars(CHOSEN) | {"stage_graphs": False})
    assert loaded.value.args == (want,)


@pytest.mark.parametrize(
    ("setting", "strict"), [("1", True), ("true", True), (" On ", True), ("No", False), ("", False)]
)
def test_a_variable_takes_the_usual_words(monkeypatch, setting, strict):
    monkeypatch.setenv("NPU_TTS_STRICT", setting)
    assert Options.of().strict is strict
    assert Options.of(strict=not strict).strict is not strict


def test_a_keyword_and_a_variable_each_switch_paths_off(monkeypatch):
    monkeypatch.setenv("NPU_TTS_OFF", "graphs, rope,")
    monkeypatch.setenv("NPU_TTS_TRITON", "false")
    got = Options.of(off={"int8", "swiglu"}, graphs=True, triton=True, int8=True)
    assert got == Options(graphs=False, triton=False, off=("rope", "swiglu"))


def test_torchs_and_pathlibs_values_become_json_values():
    got = Options.of(device=torch.device("cpu", 0), dtype=torch.float16, lora=Path("a"), nz=None, beams=2)
    assert (got.device, got.dtype, got.for_model) == ("cpu:0", "float16", {"lora": "a", "beams": 2})


@pytest.mark.parametrize(
    "bad", [{"batch_size": 0}, {"max_length": 32769}, {"chunk_frames": "8"}, {"graphs": "no"}, {"off": 3}, {"lora": ""}]
)
def test_a_bad_value_names_its_option(bad):
    with pytest.raises(InputError, match=f"^{next(iter(bad))} must be"):
        Options.of(**bad)


def test_the_cache_key_has_all_that_shapes_the_engine():
    assert OPTIONS.keys() - CHOSEN.cache_key.keys() == {"device", "strict", "self_check"}
    assert Options.of(beams=2).cache_key != Options.of().cache_key
