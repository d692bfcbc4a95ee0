"""The prompts that unsloth's recipe trains on and that Sunbird's guide speaks with, and a fine-tune's layouts."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

import npu_tts
from npu_tts import EncodedClip, InputError, Request
from npu_tts.doctor import model as doctor
from npu_tts.models.spark_tts.frontend import OPTIONS, SparkFrontend
from npu_tts.models.spark_tts.layout import language_folder
from tests.support import assert_same_audio

CODES = list(range(100, 132))
PINNED = "".join(f"<|bicodec_global_{code}|>" for code in CODES) + "<|end_global_token|><|start_semantic_token|>"


@pytest.fixture(scope="module")
def tuned(checkpoint):
    return npu_tts.load(checkpoint("spark-salt", frames=6), device="cpu", batch_size=1, max_length=512)


@pytest.fixture(scope="module")
def spell(checkpoint):
    tokenizer = Tokenizer.from_file(str(checkpoint("spark-tts") / "LLM/tokenizer.json"))
    return lambda prompt: "".join(f"<|{t}|>" if isinstance(t, str) else tokenizer.decode([t]) for t in prompt.tokens())


def trained_on(text):
    return f"<|task_tts|><|start_content|>{text}<|end_content|><|start_global_token|>"


@pytest.mark.parametrize(
    ("voice", "prefix"), [(None, ""), ("default", ""), ("Elise", "Elise: "), ("SPK 01", "SPK 01: ")]
)
def test_the_prompt_is_unsloths(tuned, spell, voice, prefix):
    (prompt,) = tuned.plan(Request("Hi. I am here.", voice=voice)).prompts
    assert spell(prompt) == trained_on(f"{prefix}Hi. I am here.")


@pytest.mark.heavy
def test_a_speakers_number_speaks_as_sunbirds_guide_does(tuned, spell):
    script = tuned.plan(Request.of("Oli otya? Ndi bulungi. ...", voice="248", voice_codes=CODES))
    assert [*map(spell, script.prompts)] == [
        trained_on(f"248: {s}") + PINNED for s in ("Oli otya?", "Ndi bulungi. ...")
    ]

    request = Request("Oli otya? Ndi bulungi.", voice="248", seed=1)
    whole, first = tuned.speak(request), tuned.speak("Oli otya?", voice="248", seed=1)
    second = tuned.speak("Ndi bulungi.", voice="248", seed=2, voice_codes=first.latents[-1, 1:])
    assert_same_audio(whole.audio, np.concatenate([first.audio, second.audio]))
    assert_same_audio(np.concatenate(list(tuned.stream(request))), whole.audio)
    for settings, passes in (({"voice": "248", "by_sentence": False}, 1), ({"by_sentence": True}, 2)):
        assert len(tuned.plan(Request.of(request.text, **settings)).prompts) == passes


def test_a_sentence_too_long_for_a_slot_is_cut(tuned, spell):
    prompts = tuned.plan(Request("Oli otya, mukwano gwange omulungi?", voice="248")).prompts
    assert len(prompts) > 1
    assert (
        "".join(spell(p).partition(": ")[2].partition("<|")[0] for p in prompts).replace(" ", "")
        == "Oliotya,mukwanogwangeomulungi?"
    )


@pytest.mark.heavy
def test_only_the_release_describes_a_voice_unasked(checkpoint, tuned, tmp_path):
    release, request = checkpoint("spark-tts"), Request("Hi")
    assert all(SparkFrontend(folder).prepare(request).style for folder in (release, release / "LLM"))
    assert tuned.frontend.prepare(Request("Hi", voice="Male")).style[0] == "gender_1"
    config = shutil.copytree(release, tmp_path / "copy") / "LLM/config.json"  # a fine-tune was saved over the release's
    config.write_text(json.dumps(json.loads(config.read_text()) | {"transformers_version": "4.55.4"}))
    assert not SparkFrontend(tmp_path / "copy").prepare(request).style
    assert language_folder(shutil.copytree(release / "LLM", tmp_path / "copy", dirs_exist_ok=True)) == tmp_path / "copy"


def test_a_name_in_use_is_the_models_own(checkpoint):
    """A server lets no upload take such a name."""
    frontend = SparkFrontend(checkpoint("spark-salt", frames=6))
    frontend.prepare(Request("Hi", voice="Elise"))
    assert [frontend.owns_voice(name) for name in ("elise", "248", "Male", "ann")] == [True, True, True, False]


@pytest.mark.heavy
def test_a_folder_with_only_its_language_model_takes_the_codec_of_the_variable(
    checkpoint, tuned, tmp_path, monkeypatch
):
    shutil.copytree(checkpoint("spark-tts", frames=6) / "LLM", tmp_path / "LLM")
    monkeypatch.setenv("NPU_TTS_SPARK_CODEC", str(tmp_path))
    assert "BiCodec/model.safetensors is missing" in str([*doctor.checks(str(tmp_path))])
    monkeypatch.setenv("NPU_TTS_SPARK_CODEC", str(checkpoint("spark-tts")))
    assert [check.status for check in doctor.checks(str(tmp_path))] == ["ok"]
    model = npu_tts.load(tmp_path, device="cpu", batch_size=1, max_length=512)
    assert_same_audio(model.speak("Hi", seed=1).audio, tuned.speak("Hi", seed=1).audio)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"voice": "a\nb"}, "one line"),
        ({"voice": "Elise", "speed": "high"}, "a name or an id takes none"),
        ({"voice_codes": CODES, "voice": "male"}, "takes none"),
        ({"voice_codes": CODES[1:]}, "a list of 32"),
        ({"voice_codes": [CODES] * 32}, "a list of 32"),
        ({"voice_codes": [4096] * 32}, "from 0 to 4095"),
        ({"voice_codes": ["1"] * 32}, "whole numbers"),
        ({"voice_codes": CODES, "ref_audio": EncodedClip({"voice": np.array(CODES)})}, "Leave one"),
        ({"by_sentence": "no"}, "true or false"),
    ],
)
def test_a_bad_request_names_its_cause(tuned, settings, cause):
    with pytest.raises(InputError, match=cause):
        tuned.speak("Hi", **settings)


def test_every_option_reaches_the_prompt(tuned):
    values = {"temperature": 1.1, "top_k": 3, "top_p": 0.5, "repetition_penalty": 1.2, "pitch": "low", "speed": "low"}
    values |= {"voice_codes": CODES, "by_sentence": True}
    prompts = [tuned.frontend.prepare(Request("Hi", seed=1, options={name: values[name]})) for name in OPTIONS]
    assert len({*map(repr, prompts), repr(tuned.frontend.prepare(Request("Hi", seed=1)))}) == len(OPTIONS) + 1
