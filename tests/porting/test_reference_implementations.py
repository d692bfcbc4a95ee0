"""The reference implementations of Qwen3-TTS and VoxCPM, on random weights."""

import pytest
import torch

import npu_tts
from tests.porting.parts import swapped
from tests.support import assert_same_audio

pytestmark = pytest.mark.heavy


def ran(report):
    return {change.operator for change in report.changed if change.forms}


def test_qwen_tts(checkpoint):
    from qwen_tts import Qwen3TTSModel

    theirs = Qwen3TTSModel.from_pretrained(checkpoint(), dtype=torch.float32)

    def speak():
        options = {"do_sample": False, "subtalker_dosample": False, "max_new_tokens": 5}
        return theirs.generate_custom_voice("Hello there.", "ryan", **options)[0][0]

    want = speak()
    talker, codec = npu_tts.optimize(theirs.model), npu_tts.optimize(theirs.model.speech_tokenizer.model)
    assert_same_audio(speak(), want)
    assert ran(talker) == {"rms_norm", "swiglu", "rope", "attention"}
    assert ran(codec) >= {"rms_norm", "swiglu", "rope", "snake"}


def test_voxcpm(checkpoint):
    from voxcpm import VoxCPM

    theirs = VoxCPM.from_pretrained(str(checkpoint("voxcpm-0.5b")), load_denoiser=False, optimize=False, device="cpu")
    model = theirs.tts_model.float()
    model.config.dtype = "float32"
    for stack in (model.base_lm, model.residual_lm):
        stack.setup_cache(1, 128, "cpu", torch.float32)

    def speak():
        torch.manual_seed(0)
        return theirs.generate("Hello there.", max_len=4, inference_timesteps=3, retry_badcase=False)

    want = speak()
    report = npu_tts.optimize(model)
    assert_same_audio(speak(), want)
    assert ran(report) == swapped(report) == {"rms_norm", "swiglu", "rope", "attention", "snake", "weight_norm"}
    assert not report.skipped
