"""What the report finds, where, and in which order."""

import json
import linecache
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from npu_tts import InputError
from npu_tts.dryrun import budget
from npu_tts.dryrun.counters import TOTALS
from npu_tts.dryrun.kinds import KINDS
from npu_tts.dryrun.report import Report
from tests.support import NPU_TTS, ROOT, dry_run, run

pytestmark = pytest.mark.dryrun

ANTIPATTERNS, STEPS = (Path(__file__).with_name("programs") / name for name in ("antipatterns.py", "steps.py"))


@pytest.fixture(scope="module")
def antipatterns(tmp_path_factory):
    return dry_run(tmp_path_factory.mktemp("antipatterns"), sys.executable, ANTIPATTERNS, cwd=ANTIPATTERNS.parent)


def test_each_antipattern_is_found_at_its_line_and_nothing_else_is(antipatterns):
    expected, found = Counter(), Counter()
    for number, line in enumerate(ANTIPATTERNS.read_text().splitlines(), 1):
        expected.update({(number, kind): int(count) for kind, count in re.findall(r"[#,] ([a-z_64]+) (\d+)", line)})
    for finding in antipatterns[1]["findings"]:
        assert (finding["file"], finding["via"]) == (str(ANTIPATTERNS), None)
        if finding["severity"] != "note":
            found[finding["line"], finding["kind"]] += finding["count"]
    assert dict(found) == dict(expected)
    assert {kind for _, kind in found} == set(KINDS) - {"needs_transfer", "non_contiguous_input"}


def test_errors_come_first_then_costs_then_what_is_in_no_loop(antipatterns):
    findings = antipatterns[1]["findings"]
    severities = [finding["severity"] for finding in findings]
    assert severities == sorted(severities, key=["error", "warning", "note"].index)
    costs = [(f["kind"], f["count"], f["cost"]) for f in findings if f["severity"] == "warning"]
    assert {*costs[:2]} == {("blocking_call", 40, 400), ("float_mask", 6, 78)}
    times = [f["time_us"]["mid"] for f in findings if f["severity"] == "warning"]
    assert times == sorted(times, reverse=True)
    once = [(f["count"], f["cost"], f["in_loop"]) for f in findings if f["severity"] == "note"]
    assert once[:2] == [(10, 0, False), (9, 0, False)], "the weights of the model, and those of the dictionary"


def test_the_terminal_shows_the_line_the_fix_and_the_limits(antipatterns):
    shown = antipatterns[0].stderr
    assert re.search(
        r" \d\. antipatterns.py:39: blocking_call x40, [\d.]+ ms \(.*item.*\n +Fix: Keep the value on the", shown
    )
    assert "position was 0 at the capture, and has changed" in shown
    assert all(limit in " ".join(shown.split()) for limit in antipatterns[1]["cannot_see"])
    assert "cannot see a card's real times" in shown


def gated(folder, *options):
    done = run(*NPU_TTS, "dry-run", "--report", folder / "r.json", *options, check=False)
    return done, json.loads((folder / "r.json").read_text())


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    steps = [f"--step={name}" for name in ("Talker.advance", "Block", "chunks", "Block.advance")]
    limits = [f"--max-launches={limit}" for limit in ("78", "frame=13", "Block=4")]
    return gated(tmp_path_factory.mktemp("clean"), *steps, *limits, sys.executable, STEPS)


def test_a_clean_program_has_nothing_to_fix_and_meets_its_exact_budget(clean):
    done, report = clean
    assert (done.returncode, report["host_launches"]) == (0, 78), done.stderr
    assert {finding["severity"] for finding in report["findings"]} == {"note"}
    assert "No findings to fix." in done.stderr
    assert [budget["launches"] for budget in report["budgets"]] == [78, 13, 4]


def test_launches_by_step(clean):
    keys = "calls", "host_launches", "median_launches", "max_launches", "syncs"
    assert {step["name"]: tuple(map(step.get, keys)) for step in clean[1]["steps"]} == {
        "frame": (5, 61, 12, 13, 0),
        "Talker.advance": (5, 60, 12, 12, 0),
        "Block": (15, 60, 4, 4, 0),
        "audio": (1, 4, 4, 4, 1),
        "chunks": (3, 2, 1, 1, 0),  # a call for each item, and one to its end
        "text": (1, 0, 0, 0, 0),
    }


def test_launches_by_module(clean):
    assert [tuple(module.values())[:6] for module in clean[1]["modules"]] == [
        ("Talker.layers.*", "Block", 15, 60, 30, 0),
        ("Talker.layers.*.up", "Linear", 15, 15, 15, 0),
        ("Talker.layers.*.down", "Linear", 15, 15, 15, 0),
    ]


def test_a_gate_fails_one_launch_over_and_where_it_tested_nothing(clean):
    totals, steps = {key: clean[1][key] for key in TOTALS}, clean[1]["steps"]
    limits = map(budget.parse, ("77", "frame=12", "fraem=99", "text=99", "audio=4"))
    verdicts = [limit.judge(totals["host_launches"], steps) for limit in limits]
    assert [verdict["passed"] for verdict in verdicts] == [False, False, False, False, True]
    report = Report("910B3", totals, {}, [], steps, [], verdicts)
    assert not report.within_budget, "the next test shows that this gives the exit status 1"
    shown = report.summary()
    assert "Over budget: the costliest call of the step 'frame' made 13 host launches, and may make 12." in shown
    assert "the step 'fraem' never ran" in shown


@pytest.mark.parametrize(("command", "status"), [("true", 1), ("exit 7", 7)])
def test_a_gate_fails_if_nothing_ran_and_keeps_the_commands_own_failure(tmp_path, command, status):
    done, _ = gated(tmp_path, "--max-launches", 5, "sh", "-c", command)
    assert done.returncode == status
    assert "Nothing ran on the NPU" in done.stderr


@pytest.mark.parametrize("text", ["", "0", "-1", "frame", "frame=", "=4", "1.5", "frame=4k", "9" * 99])
def test_a_budget_that_is_no_count_is_refused(text):
    with pytest.raises(InputError, match="is not a launch budget"):
        budget.parse(text)


QWEN = """
import sys, torch
from qwen_tts import Qwen3TTSModel
model = Qwen3TTSModel.from_pretrained(sys.argv[1], device_map="npu", dtype=torch.bfloat16)
(wave,), _ = model.generate_custom_voice("Hello there.", "ryan", max_new_tokens=5)
assert len(wave) == 4 * 1920 and wave.std() > 0.02
"""
VOXCPM = """
import sys
from voxcpm import VoxCPM
model = VoxCPM.from_pretrained(sys.argv[1], load_denoiser=False, optimize=False)
assert model.generate("Hello there.", max_len=5, inference_timesteps=2, retry_badcase=False).std() > 0.02
"""


def waits_in_loops(report):
    """The count of each wait, by the statement of the reference implementation and that of the library."""

    def source(place):
        return place and linecache.getline(place["file"], place["line"]).partition("  #")[0].strip()

    waits = [found for found in report["findings"] if found["kind"] == "blocking_call"]
    assert 0 <= report["syncs"] - sum(found["count"] for found in waits) < 10, "a call that waits twice counts once"
    return {(source(found), source(found["via"])): found["count"] for found in waits if found["in_loop"]}


@pytest.mark.slow
def test_the_per_frame_syncs_of_qwen_tts(checkpoint, tmp_path):
    """Five steps of the talker make four frames, and a frame is 15 steps of the predictor."""
    _, report = dry_run(tmp_path, sys.executable, "-c", QWEN, checkpoint(codebooks=16))
    finished, unpadded = "elif this_peer_finished:", "if not _is_torch_xpu_available or query_length == 1"
    assert waits_in_loops(report) == {
        ("predictor_result = self.code_predictor.generate(", finished): 60,
        ('"full_attention": create_causal_mask(**mask_kwargs),', unpadded): 60,  # of `padding_mask.all()`
        ("talker_result = self.talker.generate(", finished): 5,
        ("talker_result = self.talker.generate(", "return torch.isin(elements, test_elements)"): 5,
        ("causal_mask = mask_function(", unpadded): 5,
        ("or (cache_position is not None and cache_position[0] == 0)", None): 5,
    }
    errors = {(f["kind"], f["detail"]) for f in report["findings"] if f["severity"] == "error"}
    assert errors == {("cuda_import", "flash_attn")}, "it was told npu, and needs no transfer"


def test_the_per_frame_syncs_of_voxcpm_which_knows_only_cuda(checkpoint, tmp_path):
    _, report = dry_run(tmp_path, sys.executable, "-c", VOXCPM, checkpoint("voxcpm2"))
    step = "torch.tensor([self.{}.kv_cache.step()], device=curr_embed.device)"
    stop = "stop_flag = self.stop_head(self.stop_actn(self.stop_proj(lm_hidden))).argmax(dim=-1)[0].cpu().item()"
    assert waits_in_loops(report) == {
        (stop, None): 5,
        ("curr_embed[:, 0, :], " + step.format("base_lm"), None): 5,
        ("curr_residual_input, " + step.format("residual_lm"), None): 5,
    }
    first = report["findings"][0]
    assert first["kind"] == "needs_transfer"
    assert "torch.cuda.is_available()" in linecache.getline(first["file"], first["line"])


@pytest.mark.slow
def test_the_manual_shows_what_its_example_prints(tmp_path):
    blocks = dict(reversed(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "dry-run.md").read_text(), re.DOTALL)))
    (tmp_path / "talker.py").write_text(blocks["python"])
    options = blocks["sh"].partition(" -- ")[0].split()[1:]
    assert run(*NPU_TTS, *options, sys.executable, "talker.py", cwd=tmp_path, check=False).stderr.endswith(
        blocks["text"]
    )
