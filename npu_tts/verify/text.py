"""Formats a report for a terminal."""

from collections import Counter

from npu_tts.bench.traces import Json

_SHOWN = ("tolerances", "steps", "latents", "audio", "length_ratio", "added_errors")  # others, only where they fail


def _measure(name: str, measure: Json) -> str:
    value = "NaN" if measure["value"] is None else f"{measure['value']:.3g}"
    if measure["holds"]:
        return f"{name} {value}"
    return f"{name} {value} is over {measure['limit']:.3g}" + f" ({measure['at']})" * bool(measure["at"])


def line(entry: Json) -> str:
    shown = [_measure(name, m) for name, m in entry["measures"].items() if name in _SHOWN or not m["holds"]]
    said = "; ".join(filter(None, (*shown, entry["error"], entry["note"])))
    status = entry["status"].upper() if entry["status"] == "failed" else entry["status"]
    return f"{status:<8}{entry['check']:<8}{entry['case']:<26} {said}"


def _timing(timing: Json) -> list[str]:
    if not timing["speeches"]:
        return ["Nothing was timed: no text was spoken on both paths."]
    lines = [
        f"{path:<6}RTF {timing[path]['rtf']:.3f}, first audio after {1000 * timing[path]['first_audio_seconds']:.0f} ms"
        for path in ("fast", "plain")
    ]
    return [*lines, timing["note"] or f"The fast path is {timing['speedup']:.2f} times as fast, one stream at a time."]


def summary(report: Json) -> str:
    counts = Counter(entry["status"] for entry in report["checks"])
    graphs = sum(grant["graphs"] for grant in report["fast_paths"]["graphs"])
    lines = [
        f"{report['model']} on {report['chip']}, {report['config']['dtype']}, {graphs} graphs. "
        f"Evidence: {report['evidence']}. Tolerance: {report['plan']['tolerance']:.3g}.",
        *(f"Not in use, and so not checked: {cause}." for cause in report["config"].get("fallbacks", ())),
        "",
        *map(line, report["checks"]),
        "",
        *_timing(report["timing"]),
    ]
    for language, score in (report["words"] or {}).items():
        rates = ", ".join(f"{path} {score[path]['rate']:.1%}" for path in ("fast", "plain"))
        lines.append(f"{language} {score['unit']} errors: {rates}")
    return "\n".join([*lines, "", ", ".join(f"{count} {status}" for status, count in counts.items())])
