"""A folder whose tokenizer names code of its own, as the released VoxCPM2's does, with an adapter as stock takes it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.serving.server import embedded_audio, events, serve
from tests.support import assert_same_audio, differ

pytestmark = [pytest.mark.server, pytest.mark.slow]


def test_voxcpm2_is_served_with_its_adapter_and_its_code_is_never_run(checkpoint, on_cpu, tmp_path):
    model, adapter = shutil.copytree(checkpoint("voxcpm2"), tmp_path / "model"), tmp_path / "adapter"
    with (model / "tokenization_voxcpm2.py").open("a") as code:
        code.write(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    adapter.mkdir()
    torch.manual_seed(0)
    pair = {"lm_to_dit_proj.lora_A": 0.2 * torch.randn(2, 192), "lm_to_dit_proj.lora_B": 0.2 * torch.randn(128, 2)}
    save_file(pair, adapter / "lora_weights.safetensors")
    (adapter / "lora_config.json").write_text(json.dumps({"lora_config": {"r": 2, "alpha": 4, "enable_proj": True}}))
    said, size = {"text": "Hello", "seed": 1, "max_frames": 4}, {"batch_size": 1, "max_length": 256}
    wanted = embedded_audio(model, tmp_path, {"said": said}, lora=adapter, **size)["said"]
    assert differ(wanted, embedded_audio(model, tmp_path, {"said": said}, **size)["said"])

    overrides = json.dumps({"voxcpm2_runtime_config": {"startup_lora_path": str(adapter)}})
    with serve(model, tmp_path, f"--max-num-seqs 1 --max-model-len 256 --hf-overrides '{overrides}'") as server:
        assert_same_audio(server.audio(input="Hello", seed=1, max_new_tokens=4), wanted)
        usage = events(server.speech(input="Hello", max_new_tokens=2, stream=True, response_format="pcm"))[-1]["usage"]
        assert usage["input_tokens"] == on_cpu("voxcpm2").frontend.count_tokens("Hello")
    assert not (tmp_path / "ran").exists()
