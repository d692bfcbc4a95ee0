"""Advice on what to change, ranked by the most recorded time that each change could save."""

from collections.abc import Iterator
from typing import Any

Report = dict[str, Any]
Advice = tuple[int, str, str]  # the most nanoseconds to save, what was found, and the flag or key to change

_LEAST_SHARE = 0.01  # advice that saves less of the wall time is left out
BUSY_SHARE = 0.75  # a device that has work for this share of the time is not limited by its host
_STOCK = "On vLLM-Omni, unset NPU_TTS_DISABLE and leave out a stock --deploy-config."


def _set(key: str, value: str) -> str:
    return f"""`load(..., {key}={value})`, or `--hf-overrides '{{"{key}": {value.lower()}}}'` on the server"""


def _where(found: Report) -> str:
    return f", mostly in {found['stage']}" if found["stage"] else ""


def _waiting(report: Report) -> Iterator[Advice]:
    engine, verdict = report["engine"], report["verdict"]
    if not verdict or verdict["occupied_share"] >= BUSY_SHARE:
        return
    idle = f"The device waits for the host {1 - verdict['occupied_share']:.0%} of the time"
    eager = report["kernel_count"] - report["replayed_kernels"]
    if 2 * eager > report["kernel_count"]:
        reason = next((path["reason"] for path in report["fast_paths"] if path["name"] == "graphs"), "")
        found = f"{idle}, and {eager:,} kernels were launched one by one{f' ({reason})' if reason else ''}."
        if not engine:
            fix = f"Replay each step as a graph: `npu_tts.Graphed` for your own code. {_STOCK}"
        elif "graphs allowed" in reason:
            fix = "Ask for fewer graphs: lower `--batch-size` and `--max-length`, or max_num_seqs and max_model_len."
        else:
            fix = f"Leave out `--eager`, or set {_set('graphs', 'True')}."
        yield verdict["idle_ns"], found, fix
        return
    fix = "Look at the stages with the most host time, and bind the process to the card's CPUs: CPU_AFFINITY_CONF=1."
    if engine and engine["chunk_frames"] < 32:
        fix = f"Make more frames between two waits: {_set('chunk_frames', str(min(32, 2 * engine['chunk_frames'])))}."
    yield verdict["idle_ns"], f"{idle}, although its kernels come from graphs.", fix


def _communication(report: Report) -> Iterator[Advice]:
    if waiting := (report["verdict"] or {}).get("communication_ns"):
        found = f"Communication that overlaps no computing takes {waiting / report['wall_ns']:.0%} of the time."
        fix = (
            "A collective mostly waits for the slowest card, so report each rank's capture. "
            "If the model fits on one card, run a replica on each, which needs no communication."
        )
        yield waiting, found, fix


def _syncs(report: Report) -> Iterator[Advice]:
    syncs, frames = {name: row["syncs"] or 0 for name, row in report["stages"].items()}, report["frames"]
    if frames and report["verdict"] and sum(syncs.values()) > 2 * frames:
        worst = max(syncs, key=syncs.__getitem__)
        found = f"The host blocks {sum(syncs.values()) / frames:.1f} times a frame, most often in {worst}."
        fix = "`npu-tts dry-run --report FILE -- COMMAND` names each line that blocks."
        yield report["verdict"]["idle_ns"] // 2, found, fix


def _kernels(report: Report) -> Iterator[Advice]:
    reasons = {path["name"]: path["reason"] for path in report["fast_paths"]}
    for run in report["fusable"]:
        name, reason = run["operator"], reasons.get(run["operator"])
        found = f"{run['kernel_count']:,} kernels compute an unfused {name} {run['repeats']:,} times{_where(run)}."
        if not report["engine"]:
            fix = f"Use the fused operator `npu_tts.ops.{name.upper()}`. {_STOCK}"
        elif reason and "switched off" not in reason:
            fix = f"Its fused implementation was not used: {reason}. Another `--dtype` may allow it."
        else:
            fix = f"Leave out `--no-fused`, or set {_set('fused', 'True')}."
        yield run["total_ns"], found, fix
    if (slow := report["ai_cpu"])["count"]:
        found = f"{slow['count']:,} kernels ran on the AI CPU{_where(slow)}, mainly {slow['types'][0]['type']}."
        yield slow["total_ns"], found, "Give them a dtype that the AI Core has, such as float32 or float16: `--dtype`."
    if (casts := report["casts"])["count"]:
        fix = "Keep one dtype from the weights to the logits: `--dtype bfloat16`, or float16 on 310P."
        yield casts["total_ns"], f"{casts['count']:,} kernels only change a dtype{_where(casts)}.", fix
    if private := next((row for row in report["layout_changes"]["types"] if row["type"] == "TransData"), None):
        fix = "Set `torch.npu.config.allow_internal_format = False`. With our engine, compare `--no-nz`."
        yield private["total_ns"], f"{private['count']:,} TransData kernels convert to and from private formats.", fix


def _stages(report: Report) -> Iterator[Advice]:
    engine, floor, stages = report["engine"], report["bandwidth_floor"], report["stages"]
    if not engine or engine["dry_run"]:
        return
    steps = engine["options"].get("flow_steps", 10)
    if (row := stages.get("flow solve")) and row["share"] > 0.3 and steps > 6:
        fix = f"Trade quality for speed with `--flow-steps 6`, or {_set('flow_steps', '6')}. Listen to the result."
        yield row["wall_ns"] * (steps - 6) // (steps - 1), f"The flow solve takes {row['share']:.0%}.", fix
    if (row := stages.get("reference encoding")) and row["share"] > 0.05:
        fix = "Encode it once with `encode_clip(...).save(...)`, and give `--ref-audio` the .safetensors file."
        yield row["wall_ns"], f"Encoding the reference clip takes {row['share']:.0%}.", fix
    if (row := stages.get("vocoder")) and row["share"] > 0.2 and engine["chunk_frames"] < 16:
        fix = f"Give it more frames a call: {_set('chunk_frames', '16')}."
        yield row["wall_ns"] // 2, f"The vocoder takes {row['share']:.0%}.", fix
    if engine["device"] == "cpu":
        yield report["wall_ns"], "The model ran on the CPU, with no graphs.", "Run it on a card: `--device npu`."
    elif engine["dtype"] == "float32":
        found = "float32 doubles the bytes that a frame reads, and has no fused attention."
        yield report["compute_busy_ns"] // 2, found, "Use `--dtype bfloat16`, or float16 on 310P."
    if floor and floor["times_floor"] and floor["times_floor"] < 2 and not engine["int8"]:
        fix = f"Halve them with `--int8`, or {_set('int8', 'True')}. The audio changes: listen to the result."
        stake = round(floor["floor_ms"] * 1e6 * report["frames"] / 2)
        yield stake, "Reading the weights takes over half of a frame's device time.", fix
    if floor and floor["times_floor"] and report["verdict"]["bound"] == "device-bound" and report["batch"] == 1:
        found = f"One request keeps the device busy, at {floor['times_floor']:.1f} times the bandwidth floor."
        yield 0, found, "For throughput, let requests share each frame: `--batch-size`, or max_num_seqs."


def _unranked(report: Report) -> Iterator[Advice]:
    """Advice whose gain cannot be read from the recording."""
    engine, stages = report["engine"], report["stages"]
    if off := [path["name"] for path in report["fast_paths"] if "triton" in path["reason"].lower()]:
        fix = "Install triton-ascend, and leave out `--no-triton`. The fast paths' table gives each reason."
        yield 0, f"These ran without our Triton kernels: {', '.join(off)}.", fix
    for path in report["fast_paths"]:
        if path["expected"] and path["active"] is False:
            found = f"The engine chose the fast path {path['name']}, but no kernel of it was recorded."
            yield 0, found, "Record again with `npu-tts profile record`, which uses Level1 and a whole request."
    if engine and "frame" in stages and not engine["stage_graphs"] and report["fast_paths"][0]["expected"]:
        fix = f"Record with `--stage-graphs`, or {_set('stage_graphs', 'True')}."
        yield 0, "One graph holds the whole frame, which hides its stages.", fix
    if not report["stages_marked"] and "prepare input" in stages:
        found = "These are stock vLLM-Omni's ranges. Its Qwen3-TTS code predictor runs inside `prepare input`."
        yield 0, found, f"Our pipeline marks each stage. {_STOCK}"
    elif not report["stages_marked"]:
        fix = 'Mark them with `with npu_tts.stage("name"):`. Stock vLLM-Omni needs VLLM_CUSTOM_SCOPES_FOR_PROFILING=1.'
        yield 0, "No stage range was read.", fix
    elif report["linked_kernels"] and report["unattributed_ns"] > report["compute_sum_ns"] / 2:
        fix = "Under plain msprof, set TASK_QUEUE_ENABLE=0, so that kernels are launched from within their stage."
        yield 0, "Most device time was launched outside every stage.", fix
    if (cold := report["cold_start_seconds"]) and (seconds := (cold["capture"] or 0) + (cold["warm_up"] or 0)) > 30:
        fix = "Fewer buckets start faster: lower `--batch-size` and `--max-length`, or max_num_seqs and max_model_len."
        yield 0, f"Warm-up and capture take {seconds:.0f} s.", fix


def advise(report: Report) -> list[dict[str, Any]]:
    rules = _waiting, _communication, _syncs, _kernels, _stages, _unranked
    found = [advice for rule in rules for advice in rule(report)]
    least = _LEAST_SHARE * report["wall_ns"]
    return [
        {"at_stake_ns": stake or None, "finding": finding, "fix": fix}
        for stake, finding, fix in sorted(found, key=lambda advice: -advice[0])
        if not stake or stake >= least
    ]
