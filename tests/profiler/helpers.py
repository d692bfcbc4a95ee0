from click.testing import CliRunner

from npu_tts.cli.profile import profile
from npu_tts.profiler.readers import read_capture
from npu_tts.profiler.report import build


def invoke(*args):
    """Runs `npu-tts profile` in this process, and returns its stdout."""
    return CliRunner().invoke(profile, [*map(str, args)], catch_exceptions=False, standalone_mode=False).stdout


def report_of(path, **known):
    return build(read_capture(path), **known)[0]


def column(report, key):
    """By stage, with None for what is in none. Zeros are left out."""
    rows = report["stages"] | {None: report["unattributed"]}
    return {name: row[key] for name, row in rows.items() if row[key]}


def warned(report, text):
    return any(text in warning for warning in report["warnings"])
