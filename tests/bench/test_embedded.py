"""`npu-tts bench MODEL`."""

import json
import os
import sys
import weakref
from xml.etree import ElementTree

import pytest

import npu_tts.engine
from npu_tts.bench import plot
from npu_tts.bench.embedded import Embedded
from npu_tts.bench.traces import Load
from npu_tts.bench.work import TEXTS, Workload
from npu_tts.errors import InputError, SynthesisError
from tests.bench.commands import SHORT, invoke, measured
from tests.budget import KEYS, exact
from tests.support import NPU_TTS, ROOT, dry_run, python_path

SMALL = ("--device", "cpu", "--max-length", 256, *SHORT)


def words_of(svg):
    """matplotlib draws letters as paths, after a comment that holds them."""
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    return [node.text.strip() for node in ElementTree.parse(svg, parser).iter(ElementTree.Comment)]


@pytest.mark.heavy
def test_the_streams_share_the_engine_and_get_the_audio_of_speak(on_cpu, monkeypatch):
    model, busy = on_cpu("voxcpm-0.5b"), []
    step = model.engine.step
    monkeypatch.setattr(model.engine, "step", lambda: (busy.append(model.engine.jobs), step()))
    Embedded(model, Workload(seed=7)).serve(load := Load(3, 4))
    assert (set(busy), model.engine.jobs) == ({3}, 0)
    wanted = [model.speak(TEXTS[index], seed=7 + index).seconds for index in range(4)]
    assert [row["audio_s"] for row in load.figures()["requests"]] == pytest.approx(wanted)
    assert [length for _, length in load.traces[0].packets[:4]] == pytest.approx([0.08, 0.16, 0.32, 0.64])


def test_a_request_that_waits_for_a_slot_is_timed_from_its_sending(on_cpu):
    Embedded(on_cpu("voxcpm-0.5b", batch_size=1), Workload(settings={"max_frames": 3})).serve(load := Load(2, 2))
    first, second = load.traces[:2]
    assert second.sent < first.packets[0][0] < first.ended < second.packets[0][0]


@pytest.mark.heavy
def test_the_result_the_baseline_and_the_plot(checkpoint, tmp_path, monkeypatch):
    engines, load = [], npu_tts.engine.load

    def load_alone(*args, **options):
        assert not any(engine() for engine in engines), "the two would need twice the memory"
        model = load(*args, **options)
        engines.append(weakref.ref(model.engine._decoder))
        return model

    monkeypatch.setattr(npu_tts.engine, "load", load_alone)
    label, files = r"$\frac$ [bold]", ("-o", tmp_path / "a.json", "--plot", tmp_path / "a.svg")
    flags = "-c", "2,1", "--max-frames", 3, "--flow-steps", 4, "--baseline", "--label", label
    shown = invoke(checkpoint("voxcpm-0.5b"), *SMALL, *flags, *files).stdout
    result = json.loads((tmp_path / "a.json").read_text())
    assert (result["version"], result["complete"], list(result["runs"])) == (1, True, ["engine", "baseline"])
    for name, run in result["runs"].items():
        assert (run["evidence"], run["per_frame"], run["chip"]) == ("CPU", None, run["host"]["processor"])
        assert run["host"]["affinity"] and run["versions"]["torch"] and run["cold"]["first_packet_s"] > 0
        assert (run["config"]["slots"], run["config"]["options"]) == (2, {"flow_steps": 4})
        assert any(choice["form"] != "reference" for choice in run["fast_paths"]["operators"]) == (name == "engine")
        assert [level["streams"] for level in run["levels"]] == [1, 2]
        assert [row["audio_s"] for row in run["levels"][1]["requests"]] == pytest.approx([0.24] * 2)
        assert f"{run['levels'][1]['rtf']['p95']:.3f}" in shown
    assert shown.startswith(label) and "against the baseline" in shown
    assert {label, "baseline, p95", "First packet, ms"} <= set(words_of(tmp_path / "a.svg"))


def test_the_baseline_is_not_quantised(checkpoint):
    runs = measured(checkpoint("voxcpm-0.5b"), *SMALL, "-c", 1, "--max-frames", 2, "--int8", "--baseline")["runs"]
    assert [run["config"]["int8"] for run in runs.values()] == [True, False]


@pytest.mark.heavy
def test_a_clone(checkpoint, clip):
    result = measured(checkpoint("base"), *SMALL, "-c", 1, "--max-frames", 2, "--ref-audio", clip, "--ref-text", "Hi")
    assert result["work"]["settings"]["ref_audio"] == str(clip)
    assert result["runs"]["engine"]["cold"]["audio_s"] == pytest.approx(0.16)


def test_a_text_that_fails_or_does_not_fit(checkpoint, poisoned, tmp_path):
    flags = *SMALL, "-c", 1, "--max-frames", 2, "--input-file", tmp_path / "lines.txt"
    (tmp_path / "lines.txt").write_text("Fine\nNot ~ fine\n")
    with pytest.raises(SynthesisError, match="NaN"):
        invoke(poisoned(checkpoint("voxcpm-0.5b")), *flags)
    (tmp_path / "lines.txt").write_text("Fine\n" + "long " * 300)
    with pytest.raises(InputError, match="Text 2: The prompt takes"):
        invoke(checkpoint("voxcpm-0.5b"), *flags)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((), "Give a MODEL"),
        *((("model", "-c", streams), "--concurrency") for streams in ("0", "1,x", "", "1025")),
        (("model", "-c", 2, "--max-streams", 4), "Give one"),
        (("model", "--max-gap", "nan"), "above 0"),
        (("model", "--timeout", 5), "--timeout needs --url"),
        (("--url", "unused", "--baseline"), "--baseline is for the embedded engine"),
        *((("--url", "unused", "--body", body), "JSON") for body in ("[1]", "{", '{"a": NaN}', "[" * 10**5)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_usage(args, cause):
    done = invoke(*args)
    assert done.exit_code == 2
    assert cause in done.output


def test_files_that_cannot_be_written_are_refused_before_the_model_is_looked_for(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="cannot be written"):
        invoke("model", "-o", tmp_path / "absent" / "a.json")
    with pytest.raises(InputError, match="png"):
        invoke("model", "--plot", tmp_path / "a.txt")
    with pytest.raises(InputError, match="the same file"):
        invoke("model", "--plot", tmp_path / "a.png", "-o", tmp_path / "a.png")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(InputError, match="needs matplotlib"):
        invoke("model", "--plot", tmp_path / "a.png")


@pytest.mark.dryrun
def test_under_the_dry_run_it_counts_launches_and_claims_no_card(checkpoint, tmp_path):
    flags = "-c", 1, *SHORT, "--max-frames", 2, "--max-length", 256, "-o", tmp_path / "a.json"
    env = os.environ | {"PYTHONPATH": python_path(ROOT / "benchmarks" / "values_off")}  # counts need no values
    done, _ = dry_run(tmp_path, *NPU_TTS, "bench", checkpoint("voxcpm-0.5b", "deep", frames=180), *flags, env=env)
    result = json.loads((tmp_path / "a.json").read_text())
    run = result["runs"]["engine"]
    assert {key: run["per_frame"][key] for key in KEYS} == exact("voxcpm-0.5b", new_pages=1)
    assert (run["evidence"], run["streams"], run["levels"][0]["misses"]) == ("dry run", None, None)
    assert all(grant["graphs"] for grant in run["fast_paths"]["graphs"])
    assert "stand-in for Ascend910B3" in done.stdout and "DRY RUN" in done.stdout
    plot.save(result, tmp_path / "a.svg")
    assert words_of(tmp_path / "a.svg").count("dry run: not a card's times") == 4
