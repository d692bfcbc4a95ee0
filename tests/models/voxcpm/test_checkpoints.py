"""Random checkpoints against the published configs and the reference modules, and the loader against other files."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import npu_tts
from npu_tts import InputError
from npu_tts.models.voxcpm import tensors
from npu_tts.models.voxcpm.config import parse, read_config
from npu_tts.models.voxcpm.releases import RELEASES, config_file
from tests.models.voxcpm.test_parity import reference
from tests.support import assert_same_audio, shared_data

STACKS = ("base", "residual", "encoder", "dit")


@pytest.mark.parametrize("name", RELEASES)
def test_real_size_configs_are_the_published_ones_but_for_the_rope_factors(name):
    def without_factors(config):
        return replace(config, **{stack: replace(getattr(config, stack), rope_factors=()) for stack in STACKS})

    published = read_config(shared_data(f"model-configs/{name}"))
    assert without_factors(parse(config_file(name, "real"))) == without_factors(published)


@pytest.mark.parametrize("name", RELEASES.values())
@pytest.mark.heavy
def test_the_reference_model_has_exactly_our_tensors(checkpoint, name):
    """Their loader passes over missing tensors, so loading alone would prove nothing."""
    config = read_config(checkpoint(name))
    vae = {f"audio_vae.{key}": shape for key, shape in tensors.vae_tensors(config.vae).items()}
    theirs = reference(checkpoint(name)).tts_model.state_dict()
    assert tensors.model_tensors(config) | vae == {key: tuple(tensor.shape) for key, tensor in theirs.items()}


def speak(folder):
    return npu_tts.load(folder, device="cpu", batch_size=1, max_length=256).speak("Hi", seed=1, max_frames=2).audio


@pytest.mark.heavy
def test_every_file_format_gives_the_same_audio(checkpoint, tmp_path, caplog):
    folder = shutil.copytree(checkpoint("voxcpm2"), tmp_path / "model")
    save_file(torch.load(folder / "audiovae.pth")["state_dict"], folder / "audiovae.safetensors")
    weights = load_file(folder / "model.safetensors") | {"leftover": torch.ones(1)}
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    for name in ("audiovae.pth", "model.safetensors"):
        (folder / name).unlink()
    assert_same_audio(speak(folder), speak(checkpoint("voxcpm2")))
    assert "not used: leftover" in caplog.text


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("audiovae.pth", lambda p: torch.save({"x": MakesAFolder(p.with_name("ran"))}, p), "not safe to load"),
        ("audiovae.pth", lambda p: p.write_bytes(p.read_bytes()[:5000]), "cut short"),
        ("audiovae.pth", lambda p: torch.save([1], p), "does not hold named tensors"),
        ("pytorch_model.bin", lambda p: torch.save({"state_dict": {}}, p), "lacks base_lm"),
        ("pytorch_model.bin", lambda p: p.unlink(), "is missing"),
        ("tokenizer.json", lambda p: p.write_text("{}"), "not a tokenizer"),
        ("config.json", lambda p: p.write_text(p.read_text().replace('"encoder_dim"', '"use_noise_block"')), "noise"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(checkpoint, tmp_path, name, damage, message):
    folder = shutil.copytree(checkpoint("voxcpm-0.5b"), tmp_path / "model")
    damage(folder / name)
    with pytest.raises(InputError, match=message):
        speak(folder)
    assert not (folder / "ran").exists()
