from npu_tts.profiler.readers import read_capture
from npu_tts.profiler.report import build


def report_of(path, **known):
    return build(read_capture(path), **known)[0]


def column(report, key):
    """By stage, with None for what is in none. Zeros are left out."""
    rows = report["stages"] | {None: report["unattributed"]}
    return {name: row[key] for name, row in rows.items() if row[key]}


def warned(report, text):
    return any(text in warning for warning in report["warnings"])
