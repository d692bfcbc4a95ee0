"""Shows a result as text."""

from collections import Counter

from npu_tts.bench.traces import Json
from npu_tts.tracing import facts

DRY_RUN_WARNING = "DRY RUN: these are the times of this host's CPU. They say nothing about an Ascend card."
_MISSES = {"failed": "failures", "rtf": "RTF over 1", "first_packet_s": "late first packets", "gap_s": "gaps"}
_HEADINGS = (
    ("", "RTF", "RTF", "First ms", "First ms", "Gap ms", "", "Audio", ""),
    ("Streams", "median", "p95", "median", "p95", "p95", "Continuity", "s per s", "Real time"),
)


def subject(run: Json) -> str:
    """What was measured, and on what."""
    if run["evidence"] == facts.UNKNOWN:
        return f"{run['model'] or 'A model'} at {run['url']}, which does not say what it runs on"
    stand_in = run["evidence"] == facts.DRY_RUN and run["config"]["device"] != "cpu"
    return f"{run['model']} on {'a stand-in for ' * stand_in}{run['chip']}, {run['config']['dtype']}"


def named(misses: list[str]) -> str:
    return ", ".join(_MISSES[miss] for miss in misses)


def answer(run: Json) -> str:
    """The sentence that says how many streams are real time."""
    if run.get("arrival_rate"):
        return f"Requests came at {run['arrival_rate']:g} a second. The streams are the most that could be in flight."
    if run["streams"] is None:
        reason = "a dry run cannot tell" if run["evidence"] == facts.DRY_RUN else "the run was cut short"
        return f"Real-time streams: {reason}."
    held, missed = run["streams"]["held"], run["streams"]["missed"]
    what = f"callers at a talk ratio of {run['talk_ratio']:g}" if run.get("talk_ratio") else "streams"
    if missed is None:
        return f"Real-time {what}: at least {held}, the most that were tried."
    misses = next(level["misses"] for level in run["levels"] if level["streams"] == missed)
    number = held if missed == held + 1 else f"{held} to {missed - 1}"
    return f"Real-time {what}: {number}. At {missed}: {named(misses)}."


def _row(level: Json) -> tuple[str, ...]:
    def cell(key: str, statistic: str) -> str:
        if level[key] is None:
            return "-"
        return f"{level[key][statistic]:.3f}" if key == "rtf" else f"{1000 * level[key][statistic]:,.0f}"

    verdict = f"no: {named(level['misses'])}" if level["misses"] else "yes"
    return (
        str(level["streams"]),
        *(cell(key, statistic) for key in ("rtf", "first_packet_s") for statistic in ("median", "p95")),
        cell("gap_s", "p95"),
        "-" if level["continuity"] is None else f"{level['continuity']:.0%}",
        f"{level['throughput']:.2f}",
        "-" if level["misses"] is None else verdict,
    )


def table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]).rstrip() for row in rows]


def _setup(run: Json) -> list[str]:
    lines = [f"Versions: {', '.join(' '.join(pair) for pair in run['versions'].items()) or 'not known'}"]
    if host := run["host"]:
        cores = len(host["affinity"] or ()) or host["cores"]
        lines.append(f"Host: {host['processor']}, {cores} of {host['cores']} cores, load {host['load']:.1f}")
    if paths := run["fast_paths"]:
        fast = Counter(choice["form"] != "reference" for choice in paths["operators"])
        graphs = sum(each["graphs"] for each in paths["graphs"])
        lines.append(f"Fast paths: {graphs} graphs, and {fast[True]} of {fast.total()} operators")
    return lines


def _section(name: str, run: Json) -> list[str]:
    dry, cold = run["evidence"] == facts.DRY_RUN, run["cold"]
    loading = "" if "url" in run else f"loaded in {sum(run['config']['cold_start'].values()):.1f} s, then "
    lines = [f"{name.capitalize()}: {subject(run)}", *_setup(run), *[DRY_RUN_WARNING] * dry]
    lines += [f"Cold: {loading}first packet after {1000 * cold['first_packet_s']:,.0f} ms, RTF {cold['rtf']:.3f}", ""]
    lines += [*table([*_HEADINGS, *map(_row, run["levels"])]), ""]
    for level in run["levels"]:
        lines += [f"At {level['streams']}, {level['failed']} failed: {error}" for error in level["errors"][:1]]
    if run["per_frame"]:
        counts = (f"{count:,g} {key.replace('_', ' ')}" for key, count in run["per_frame"].items())
        lines.append(f"Per frame: {', '.join(counts)}.")
    return [*lines, answer(run), ""]


def _gain(runs: Json) -> list[str]:
    if "baseline" not in runs or runs["baseline"]["evidence"] == facts.DRY_RUN:
        return []
    plain = {level["streams"]: level["throughput"] for level in runs["baseline"]["levels"]}
    gains = [
        f"{level['throughput'] / plain[level['streams']]:.2f}x at {level['streams']}"
        for level in runs["engine"]["levels"]
        if plain.get(level["streams"])
    ]
    return [f"Audio per second against the baseline: {', '.join(gains)}."] if gains else []


def render(result: Json) -> str:
    sections = [line for name, run in result["runs"].items() for line in _section(name, run)]
    return "\n".join([*filter(None, [result["label"]]), *sections, *_gain(result["runs"])]).rstrip()
