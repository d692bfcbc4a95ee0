"""The scripts in profiling/. `vllm` and `msprof` are mocks here."""

import os
import sys
from pathlib import Path

import pytest
import yaml

from tests.profiler.synthetic import Synthetic, speech
from tests.support import ROOT, run


def script(name, *args, tools, **mocks):
    for tool, body in mocks.items():
        (tools / tool).write_text(f"#!/bin/sh\n{body}\n")
        (tools / tool).chmod(0o755)
    path = f"{tools}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    return run(ROOT / "profiling" / name, *args, env=os.environ | {"PATH": path}).stdout


def test_serve_gives_each_stage_a_profiler_and_changes_nothing_else(tmp_path):
    source, folder = ROOT / "stage_configs" / "voxcpm.yaml", tmp_path / "a b"
    words = script("serve.sh", "model", source, folder, "--port", 9, tools=tmp_path, vllm='printf "%s\\n" "$@"')
    copy = folder / "profiled.yaml"
    assert words.splitlines() == [
        "serve",
        "model",
        "--omni",
        "--host",
        "127.0.0.1",
        "--deploy-config",
        str(copy),
        "--port",
        "9",
    ]
    config = yaml.safe_load(copy.read_text())
    assert config["stages"][0].pop("profiler_config")["torch_profiler_dir"] == str(folder)
    assert config == yaml.safe_load(source.read_text())


def test_attach_starts_stops_exports_and_reports(tmp_path):
    with Synthetic(tmp_path / "ready") as capture:
        speech(capture)
    msprof = f"""cd {tmp_path}; case $1 in
        --dynamic=on) cat > typed; mkdir -p out/PROF_1/device_0;;
        --export=on) mv ready/* out/PROF_1/mindstudio_profiler_output;;
    esac"""
    assert "code predictor" in script("attach.sh", 0, tmp_path / "out", 0, tools=tmp_path, msprof=msprof)
    assert (tmp_path / "typed").read_text().split() == ["start", "stop", "quit"]


@pytest.mark.slow
def test_compare_records_both_paths(checkpoint, tmp_path):
    flags = "--frames", 3, "--max-length", 256, "--device", "cpu"
    assert "Wall ms per frame" in script("compare.sh", checkpoint(), tmp_path / "out", *flags, tools=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("out/*.html")) == ["diff.html", "fast.html", "plain.html"]
