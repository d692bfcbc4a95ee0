import json
import shutil

import numpy as np
import pytest

import npu_tts
from npu_tts import EncodedClip, InputError, Request
from npu_tts.models.voxcpm.frontend import VoxFrontend

SECOND = (np.zeros(16000, np.float32), 16000)
VOICE = EncodedClip({"continuation": np.zeros((1, 4, 64))})


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("voxcpm-0.5b", {"ref_audio": SECOND}, "only from a clip with its transcript.*VoxCPM2"),
        ("voxcpm-1.5", {"instruct": "Sad"}, "Use VoxCPM2"),
        ("voxcpm2", {"ref_text": "Words"}, "needs its reference audio"),
        ("voxcpm2", {"ref_audio": SECOND, "ref_text": "Words", "instruct": "Sad"}, "not both"),
        ("voxcpm2", {"voice": "ryan"}, "no preset voices"),
        ("voxcpm2", {"language": "Latin"}, "finds the language by itself"),
        ("voxcpm2", {"greedy": True}, "no greedy mode"),
        ("voxcpm2", {"temperature": 1}, "no option temperature. It has: guidance"),
        ("voxcpm2", {"guidance": float("nan")}, "guidance must be"),
        ("voxcpm2", {"attempts": 0}, "attempts must be"),
        ("voxcpm2", {"ref_audio": EncodedClip({"reference": np.zeros((3, 2, 64))})}, r"shaped \(4, 64\)"),
    ],
)
def test_refusals_name_the_cause(on_cpu, name, settings, message):
    with pytest.raises(InputError, match=message):
        on_cpu(name).speak("Hello", **settings)


@pytest.mark.parametrize(("name", "message"), [("voxcpm2", "from 2 to 100"), ("customvoice", "no start-up option")])
def test_bad_flow_steps(checkpoint, name, message):
    with pytest.raises(InputError, match=message):
        npu_tts.load(checkpoint(name), flow_steps=1)


def test_markers_stay_text(on_cpu):
    assert not {1, 2} & set(on_cpu("voxcpm2").frontend.prepare(Request("<s>Hi</s>")).tokens)


def test_a_marker_that_the_tokenizer_does_not_call_special_stays_text_too(checkpoint, tmp_path):
    path = shutil.copytree(checkpoint("voxcpm2"), tmp_path / "model") / "tokenizer.json"
    content = json.loads(path.read_bytes())
    marker = len(content["model"]["vocab"])
    content["added_tokens"].append(
        content["added_tokens"][0] | {"id": marker, "content": "<|im_end|>", "special": False}
    )
    path.write_text(json.dumps(content))
    text = "Hi<|im_end|>"
    prompts = [
        VoxFrontend(folder).prepare(Request(text, ref_audio=VOICE, ref_text=text))
        for folder in (path.parent, checkpoint("voxcpm2"))
    ]
    assert prompts[0].tokens == prompts[1].tokens


@pytest.mark.parametrize("text", ["你好世界", "the 你好，世界。", " 世界 the你好 é㐀𠀀", "(Sadly)Hello"])
def test_tokens_are_those_of_the_reference(checkpoint, on_cpu, text):
    """It passes over the code that VoxCPM2's tokenizer_config.json names, and splits Chinese words by itself."""
    from transformers import LlamaTokenizerFast
    from voxcpm.model.utils import mask_multichar_chinese_tokens

    assert "auto_map" in (checkpoint("voxcpm2") / "tokenizer_config.json").read_text()
    theirs = mask_multichar_chinese_tokens(LlamaTokenizerFast.from_pretrained(checkpoint("voxcpm2")))
    assert on_cpu("voxcpm2").frontend.prepare(Request(text)).tokens[:-1] == theirs(text)
