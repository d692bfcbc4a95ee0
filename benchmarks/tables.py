"""Shows a comparison as the Markdown tables of docs/benchmarks.md."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median

from benchmarks.contenders import SERVED
from benchmarks.parts import MODELS, PARTS, TITLES
from npu_tts.bench.traces import Json

_HEADINGS = {"host": "Host time, ms a frame", "cpu": "CPU, ms a frame", "gpu": "GPU, ms a frame"}
# Without values, stock's count of device kernels would lack the copies of non-contiguous inputs.
_COUNTS = ("makers", "host_launches"), ("makers", "device_kernels"), ("stock", "host_launches")
_LEAST_SHARE = 0.9  # of a core, which a contender that never waits gets on a quiet machine


def _values(record: Json | None, key: str) -> list[float]:
    return [] if record is None or record["error"] else [turn["per_frame"][key] for turn in record["rounds"]]


def ratio(records: Json, name: str, key: str = "seconds") -> float | None:
    """This contender's median divided by ours. It is None after a failure, or if noise made a median negative."""
    theirs, ours = _values(records.get(name), key), _values(records.get("ours"), key)
    return median(theirs) / median(ours) if theirs and ours and min(median(theirs), median(ours)) > 0 else None


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headings, ["---"] * len(headings), *rows))


def _table(corner: str, models: Json, rows: dict[str, list[str]]) -> list[str]:
    headings = corner, *(MODELS[model].title for model in models)
    return [markdown(headings, ([title, *cells] for title, cells in rows.items() if any(cells)))]


def _cells(models: Json, name: str, show: Callable[[Json], str]) -> list[str]:
    return [
        "" if name not in records else "failed" if records[name]["error"] else show(records)
        for records in models.values()
    ]


def _launches(models: Json) -> list[str]:
    def row(name: str, key: str) -> list[str]:
        def show(records: Json) -> str:
            times = ratio(records, name, key)
            return f"{median(_values(records[name], key)):,.0f}" + (f" ({_figure(times)}x)" if times else "")

        return _cells(models, name, show)

    rows = {f"{TITLES[name]}: {key.replace('_', ' ')}": row(name, key) for name, key in _COUNTS}
    return _table("Per frame, and as a multiple of ours", models, rows)


def _times(part: str, models: Json) -> list[str]:
    def row(name: str) -> list[str]:
        def show(records: Json) -> str:
            ms = [1000 * seconds for seconds in _values(records[name], "seconds")]
            return f"{_figure(median(ms))} ({_figure(min(ms))} to {_figure(max(ms))})"

        return _cells(models, name, show)

    def said(times: float, figure: Callable[[float], str]) -> str:
        return f"1/{figure(times)}" if part == "host" else f"{figure(times)}x"

    gains, targets = [], []
    for model, records in models.items():
        times, target = ratio(records, PARTS[part].peer(MODELS[model])), MODELS[model].targets[part]
        gains.append(f"**{said(times, _figure)}**" if times else "none")
        verdict = "not measured" if times is None else "met" if times >= target else "**missed**"
        targets.append(f"{said(target, '{:g}'.format)}: {verdict}")
    against = "the peer with graphs" if part == "gpu" else "the reference"
    rows = {title: row(name) for name, title in TITLES.items()} | {f"Against {against}": gains, "Target": targets}
    return _table(_HEADINGS[part], models, rows)


def _conditions(models: Json, result: Json, part: str) -> list[str]:
    records = [(name, record) for by_name in models.values() for name, record in by_name.items() if record["rounds"]]
    if not records:
        return []
    counts, first = sorted({len(record["rounds"]) for _, record in records}), records[-1][1]
    loads = [turn["load"] for _, record in records for turn in record["rounds"]]
    text = (
        f"Median and range of {' or '.join(map(str, counts))} rounds on {first['gpu'] or result['host']['processor']}, "
        f"{result['threads']} of {result['host']['cores']} cores each, torch {first['versions']['torch']}, "
        f"load average {min(loads):.1f} to {max(loads):.1f}."
    )
    runs = [turn["long"] for name, record in records if name not in SERVED for turn in record["rounds"]]
    share = sum(run["cpu_seconds"] for run in runs) / sum(run["seconds"] for run in runs) if runs else 1
    if part != "gpu" and share < _LEAST_SHARE:
        gains = (ratio(by_name, "makers", "cpu_seconds") for by_name in models.values())
        text += (
            f" **The machine was busy**: the contenders got {share:.0%} of a core. By CPU time, the reference "
            f"implementation takes {', '.join(_figure(times) if times else '?' for times in gains)} times as long."
        )
    return [text, ""]


def _profiles(part: str, models: Json) -> list[str]:
    """Our profile for each target that was missed."""
    lines = []
    for model, records in models.items():
        times, profile = ratio(records, PARTS[part].peer(MODELS[model])), records["ours"].get("profile")
        if profile and times and times < MODELS[model].targets[part]:
            costs = (f"`{name[:60]}` {1000 * seconds:.2f} ({calls:,.0f})" for name, seconds, calls in profile)
            lines += [f"Our profile for {MODELS[model].title}, in ms and calls a frame: {', '.join(costs)}.", ""]
    return lines


def render(result: Json) -> str:
    lines = []
    for part, models in result["parts"].items():
        lines += _launches(models) if part == "host" else []
        lines += [*_times(part, models), *_conditions(models, result, part), *_profiles(part, models)]
    return "\n".join(lines).rstrip()
