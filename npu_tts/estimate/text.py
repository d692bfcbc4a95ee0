"""Shows an estimate as text."""

from npu_tts.bench import text as bench
from npu_tts.bench.traces import Json
from npu_tts.costmodel.ranges import ENDS, as_text, figure

WARNING = "ESTIMATE: no card was measured. Each figure has its range in brackets."
_HEADINGS = (
    ("", "Device ms", "RTF", "First ms", "Gap ms", ""),
    ("Streams", "a frame", "median", "p95", "p95", "Real time"),
)


def subject(found: Json) -> str:
    options = found["options"]
    weights = f"{options['dtype']}{' with int8' * options['int8']}"
    flags = f"--batch-size {options['batch_size']} --max-length {options['max_length']}"
    return f"{found['model']} on {found['chip']}, {weights}, with {flags}"


def _count(ends: Json) -> str:
    low, mid, high = (f"{ends[end]:,}" if ends[end] is not None else "more than any number" for end in ENDS)
    return f"{mid} ({low} to {high})"


def capacity(found: Json) -> str:
    most = found["levels"][-1]
    capped = "" if most["misses"]["low"] else f" The search ended at {most['streams']:,}, so more may hold."
    if not (capped or found["search_complete"]):
        capped = " The search ran out of time, so a few more may hold."
    return f"Estimated real-time streams on one device: {_count(found['streams'])}.{capped}"


def unmet(found: Json) -> str:
    """Why no number of cards is enough."""
    alone, limits = found["levels"][0], found["limits"]
    causes = {
        "rtf": f"RTF is {as_text(alone['rtf_p95'])}, over 1",
        "first_packet_s": f"first packet takes {as_text(alone['first_packet_ms_p95'], 'ms')}, "
        f"over the limit of {limits['first_packet_ms']:g} ms",
        "gap_s": f"gaps last {as_text(alone['gap_ms_p95'], 'ms')}, over the limit of {limits['gap_ms']:g} ms",
    }
    missed = ", and its estimated ".join(causes[miss] for miss in alone["misses"]["mid"])
    return (
        f"No number of cards meets this target. With one stream alone on a {found['chip']}, its estimated {missed}. "
        "Raise the limit, or take a smaller model or a faster chip."
    )


def _verdict(misses: Json) -> str:
    if not misses["mid"]:
        return "yes" if not misses["high"] else "probably"
    return f"{'no' if misses['low'] else 'probably not'}: {bench.named(misses['mid'])}"


def table(levels: list[Json]) -> list[str]:
    keys = "frame_ms", "rtf", "first_packet_ms_p95", "gap_ms_p95"
    rows = [(str(each["streams"]), *(as_text(each[key]) for key in keys), _verdict(each["misses"])) for each in levels]
    return bench.table([*_HEADINGS, *rows])


def render(found: Json) -> str:
    streams, counts = found["at_streams"], found["per_frame"]
    stages = {"all": found["frame_ms"]} | found["stages"]
    width = max(map(len, stages))
    lines = [
        subject(found),
        WARNING,
        "",
        f"With {streams:,} stream{'s' * (streams > 1)}, for each frame of {found['frame_audio_ms']:.3g} ms of audio:",
        *(f"  {name:<{width}}  {as_text(time, 'ms')} on the device" for name, time in stages.items()),
        f"  {figure(counts['host_launches'])} launches, {figure(counts['syncs'])} waits and "
        f"{figure(counts['device_kernels'])} kernels, and {figure(counts['host_ms'])} ms measured on this host",
        f"Estimated RTF: {as_text(found['rtf'])}. Estimated first packet: {as_text(found['first_packet_ms'], 'ms')}.",
        f"Estimated memory: {as_text(found['memory_gib'], 'GiB')} of {found['card_gib']}.",
        "",
        *table(found["levels"]),
        "",
        capacity(found),
    ]
    if found.get("cards"):
        talking = f", of whom at most {found['talking']:,} hear speech at once" * (found["talking"] < found["callers"])
        lines.append(f"Estimated cards for {found['callers']:,} callers{talking}: {_count(found['cards'])}.")
    return "\n".join(lines)
