"""Runs `npu-tts bench` in this process."""

import json

from click.testing import CliRunner

from npu_tts.cli.bench import bench

SHORT = ("--requests", 2, "--warmup", 0)


def invoke(*args):
    return CliRunner().invoke(bench, [str(arg) for arg in args], catch_exceptions=False)


def measured(*args):
    done = invoke(*args, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)
