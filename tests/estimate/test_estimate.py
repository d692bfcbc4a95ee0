"""`npu-tts estimate`."""

import json
import shutil
import time

import pytest
from click.testing import CliRunner

from npu_tts.cli.estimate import estimate
from npu_tts.config.models import every_model
from npu_tts.costmodel.ranges import ENDS
from npu_tts.estimate import result, text
from npu_tts.models.piper.blank import blank_voice
from npu_tts.models.piper.onnx_file import read_onnx
from npu_tts.models.piper.voice import read_voice
from npu_tts.platform.chips import CHIPS
from tests.support import NPU_TTS, dry_run, measured_run, piper_voice, run

SMALL = "--batch-size", 2, "--max-length", 256, "--no-autotune"


def ordered(ends):
    return ends["low"] <= ends["mid"] <= ends["high"]


@pytest.fixture(scope="module")
def config_alone(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    shutil.copy(checkpoint() / "config.json", folder)
    (folder / "speech_tokenizer").mkdir()
    shutil.copy(checkpoint() / "speech_tokenizer/config.json", folder / "speech_tokenizer")
    return folder


@pytest.fixture(scope="module")
def answer(config_alone, tmp_path_factory):
    picture = tmp_path_factory.mktemp("plot") / "plot.svg"
    asked = "--callers", 100, "--talk-ratio", 0.4, "--max-first-packet", 60, "--plot", picture
    return json.loads(run(*NPU_TTS, "estimate", config_alone, *SMALL, *asked, "--json").stdout), picture


@pytest.mark.dryrun
def test_the_figures_of_one_stream_agree_with_each_other(answer):
    found, picture = answer
    assert all(ordered(found[key]) for key in ("frame_ms", "rtf", "first_packet_ms", "streams", "cards", "memory_gib"))
    assert {"talker", "code predictor", "vocoder", "prefill"} <= found["stages"].keys()
    assert sum(stage["mid"] for stage in found["stages"].values()) == pytest.approx(found["frame_ms"]["mid"], abs=0.01)
    device, host = found["frame_ms"]["mid"], found["per_frame"]["host_ms"]
    assert 0.9 * max(device, host) < 80 * found["rtf"]["mid"] < 1.2 * (device + host), "they work side by side"
    assert 2.6 < found["per_frame"]["host_launches"] < 3.4, "a sentence's start costs more than its other frames"
    assert "Estimated first packet" in picture.read_text()
    assert all(
        word in text.render(found) for word in ("ESTIMATE", "Estimated cards for 100 callers, of whom at most 49")
    )


@pytest.mark.dryrun
def test_streams_that_wait_for_a_slot_are_late(answer):
    found, _ = answer
    assert 2 <= found["streams"]["mid"] < 16, "there are two slots"
    assert found["cards"]["mid"] == -(-49 // found["streams"]["mid"])
    assert found["levels"][-1]["misses"]["mid"] == ["first_packet_s"]


@pytest.mark.dryrun
def test_a_target_that_no_number_of_cards_meets(config_alone):
    done = run(
        *NPU_TTS, "estimate", config_alone, *SMALL, "--callers=9", "--max-first-packet=0.1", "--json", check=False
    )
    assert (done.returncode, json.loads(done.stdout)["cards"]) == (1, None)
    assert "No number of cards meets this target. With one stream alone on a 910B3, its estimated first" in done.stderr


@pytest.mark.dryrun
def test_an_unknown_model():
    done = run(*NPU_TTS, "estimate", "nobody/no-such-model", check=False)
    assert done.returncode == 2
    assert all(words in done.stderr for words in ("Unknown model", "openbmb/VoxCPM2"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--chip=H100", "Unknown chip 'H100'. Use one of: 910B1"),
        ("--streams=1025", "1<=x<=1024"),
        ("--callers=0", "1<=x"),
        ("--callers=5 --talk-ratio=40", "such as 0.4 for 40%"),
        ("--callers=5 --talk-ratio=nan", "such as 0.4 for 40%"),
        ("--talk-ratio=0.4", "--talk-ratio needs --callers"),
        ("--batch-size=0", "batch_size must be"),
        ("--plot=x.txt", "A plot is one of"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(arguments, message):
    done = CliRunner().invoke(estimate, ["openbmb/VoxCPM2", *arguments.split()])
    assert message in f"{done.output}{done.exception}"


@pytest.mark.parametrize(("callers", "ratio", "talking"), [(500, 1, 500), (500, 0.4, 219), (1, 0.1, 1), (10, 0.99, 10)])
def test_the_cards_cover_the_callers_who_hear_speech_at_once(callers, ratio, talking):
    found = result.with_cards({"streams": {"low": 0, "mid": 64, "high": 128}}, callers, ratio)
    assert found["talking"] == talking
    assert found["cards"] == {"low": -(-talking // 128), "mid": -(-talking // 64), "high": None}


@pytest.mark.parametrize("name", ["en_US-ljspeech-medium", "en_GB-cori-high"])
def test_a_blank_piper_voice_has_the_shapes_of_a_released_one(name):
    voice = read_voice(piper_voice(name))
    real, blank = read_onnx(voice), blank_voice(voice)
    assert {key: array.shape for key, array in blank.arrays.items()} == {k: a.shape for k, a in real.arrays.items()}
    assert blank.strides == real.strides
    assert blank.dilations == real.dilations


@pytest.mark.slow
@pytest.mark.dryrun
def test_bench_puts_the_estimate_of_the_same_loads_beside_its_times(checkpoint, tmp_path):
    options = "-c", "1,2", "--requests", 2, "--warmup", 0, "--max-frames", 3, "--max-length", 256, "--chunk-frames", 1
    done, _ = dry_run(tmp_path, *NPU_TTS, "bench", checkpoint(), *options, "--estimate", "-o", tmp_path / "bench.json")
    found = json.loads((tmp_path / "bench.json").read_text())["runs"]["engine"]["estimate"]
    assert [level["streams"] for level in found["levels"]] == [1, 2]
    assert (found["options"]["batch_size"], found["chip"]) == (2, "910B3")
    assert "Beside the cost model's estimates for 910B3" in done.stdout


_CHIPS = [*dict.fromkeys(chip.name for chip in CHIPS)]


@pytest.mark.slow
@pytest.mark.dryrun
@pytest.mark.parametrize(
    ("model", "chip"), [(model.hub_id, _CHIPS[(3 + n) % len(_CHIPS)]) for n, model in enumerate(every_model())]
)
def test_a_released_model_is_estimated_offline_in_two_minutes_and_4_gib(model, chip):
    started = time.monotonic()
    command = *NPU_TTS, "estimate", model, "--chip", chip, "--callers", 500, "--json"
    answer, messages, _, peak = measured_run(*command)
    assert time.monotonic() - started < 120
    assert peak < 4 << 30
    found = json.loads(answer or pytest.fail(messages))
    assert all(found["frame_ms"][end] > 0 for end in ENDS)
    assert found["cards"] or "No number of cards" in messages
