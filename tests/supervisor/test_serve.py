"""`npu-tts serve` around a server that misbehaves on cue. tests/serving/test_supervised.py has the real one."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from npu_tts.config import models
from npu_tts.config.omni import Overrides
from npu_tts.errors import InputError
from npu_tts.supervisor import arguments, canary, preflight
from tests.support import NPU_TTS, ROOT, free_port, python_path

BASE = "Qwen/Qwen3-TTS-12Hz-0.6B-Base"
A_CARD = """
| NPU   Name  | Health |
| Chip        | Memory-Usage(MB) |
| 0     910B3 | OK |
| 0           | 3000 / 65536 |
| 1     910B3 | OK |
| 0           | 3000 / 65536 |
"""

# With a grace of 1 s for the 30, and 0.5 s between two looks at /health for the 5.
IMPATIENT = (
    *(sys.executable, "-c"),
    "import runpy; from npu_tts.supervisor import attempt; attempt.GRACE_SECONDS, attempt._HEALTH_SECONDS = 1, 0.5; "
    "runpy.run_module('npu_tts', run_name='__main__')",
)


class Served:
    def __init__(self, folder, *args, fault="", model=BASE, preflight=False, impatient=False, **variables):
        self.folder, self.port = folder, free_port()
        (folder / "vllm").write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -S "{ROOT}/tests/supervisor/fake_vllm.py" "$@"\n'
        )
        (folder / "vllm").chmod(0o755)
        variables |= {"PATH": f"{folder}:{os.environ['PATH']}", "FOLDER": str(folder), "FAULT": fault}
        command = [
            *(IMPATIENT if impatient else NPU_TTS),
            "serve",
            model,
            "--port",
            self.port,
            *["--no-preflight"] * (not preflight),
            *args,
        ]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), env=os.environ | variables, stdout=subprocess.PIPE, stderr=log, text=True
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def events(self, key):
        path = self.folder / "events"
        return [
            event for event in map(json.loads, path.read_text().splitlines() if path.exists() else ()) if key in event
        ]

    def left_running(self):
        pids = [pid for event in self.events("pids") for pid in event["pids"] if psutil.pid_exists(pid)]
        return [pid for pid in pids if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]

    def end(self, *signals):
        for index, number in enumerate(signals):
            time.sleep(0.5 * index)  # two signals at the same moment would count as one
            self.process.send_signal(number)
        printed = self.process.communicate(timeout=60)[0]
        assert self.left_running() == []
        assert "Traceback" not in self.log
        return self.process.returncode, printed


@pytest.fixture
def serve(tmp_path):
    started = []
    yield lambda *args, **options: started.append(Served(tmp_path, *args, **options)) or started[-1]
    for served in started:
        served.process.kill()
        for pid in served.left_running():
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.heavy
def test_ready_comes_after_the_canaries_and_a_signal_ends_all(serve, number):
    served = serve("--api-key", "secret", "-O", "3", "--hf-overrides={}", "--devices", "2-3")
    assert served.process.stdout.readline() == f"ready: http://127.0.0.1:{served.port}, profile latency\n"
    requests = [event["request"] for event in served.events("request")]
    assert [bool(request.get("stream")) for request in requests] == [*[False] * 4, True, True, *[False] * 4]
    (ready,) = {Path(event["ready_file"]) for event in served.events("ready_file")}
    assert ready.exists() and not any(event["ready"] for event in served.events("request"))
    assert len({request["ref_audio"] for request in requests if "ref_text" in request}) == 2
    assert {event["key"] for event in served.events("key")} == {"Bearer secret"}
    (start,) = served.events("argv")
    assert start["argv"][:3] == ["serve", BASE, "--omni"]
    assert start["argv"][-5:] == ["-O", "3", "--hf-overrides={}", "--host", "127.0.0.1"]
    assert start["devices"] == "2,3"
    assert served.end(number) == (0, "")
    assert served.events("signal") == [{"signal": number}] and not ready.parent.exists()


@pytest.mark.heavy
def test_the_start_up_flags_reach_the_server_under_its_own_names(serve):
    served = serve("--eager", "--off", "rope", "--flow-steps", 4, "--batch-size", 2, '--hf-overrides={"int8": true}')
    assert served.process.stdout.readline().startswith("ready")
    settings = arguments.typed(arguments.settings_of(served.events("argv")[0]["argv"]))
    assert settings["hf_overrides"] == {"int8": True, "graphs": False, "off": ["rope"], "flow_steps": 4}
    assert settings["max_num_seqs"] == 2


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        (["--max-num-seqs", "4"], {"batch_size": 2}, "the same setting"),
        (["--hf-overrides.int8", "true"], {"int8": False}, "without int8"),
        (["--hf-overrides", "[]x"], {"int8": True}, "a JSON object"),
        ([], {"chunk_frames": 99}, "from 1 to 32"),
        ([], {"lora": "no-such-adapter"}, "does not exist"),
    ],
)
def test_a_start_up_flag_that_is_wrong_or_given_twice_is_refused(args, options, cause):
    with pytest.raises(InputError, match=cause):
        arguments.completed(args, options)


@pytest.mark.parametrize(("args", "passed_on"), [([], None), (["--profile", "latency"], "latency")])
@pytest.mark.heavy
def test_upstreams_file_for_high_concurrency_selects_throughput_unless_a_profile_is_named(
    serve, tmp_path, args, passed_on
):
    deploy = tmp_path / "site" / "vllm_omni" / "deploy"
    deploy.mkdir(parents=True)
    (deploy.parent / "__init__.py").touch()
    (deploy / "qwen3_tts.yaml").write_text("stages: [{stage_id: 0}]")
    (deploy / "qwen3_tts_high_concurrency.yaml").write_text("base_config: qwen3_tts.yaml")
    served = serve(
        "--deploy-config", "qwen3_tts_high_concurrency.yaml", *args, PYTHONPATH=python_path(ROOT, tmp_path / "site")
    )
    assert served.process.stdout.readline().endswith(f"profile {passed_on or 'throughput'}\n")
    assert served.events("argv")[0]["profile"] == passed_on


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("no start", "its start did not end within 4 s"),
        ("hang", "its streamed request did not end within 2 s"),
        ("watchdog", "A step has not ended within 30 s"),
        ("crash", "warm-up request"),
        ("silent", "Its audio is silent"),
        ("empty", "It got only 0 samples"),
        ("second clip", "The cloning, 3.2 s clip request failed: The server answered 500: AICore fault"),
    ],
)
@pytest.mark.heavy
def test_a_failure_is_shown_and_the_safe_profile_takes_over(serve, fault, said):
    served = serve(
        "--start-timeout",
        4 if fault == "no start" else 60,
        "--canary-timeout",
        2,
        "--deploy-config",
        "mine.yaml",
        fault=f"{fault}:latency",
    )
    assert served.process.stdout.readline().endswith("profile safe\n")
    first, second = served.events("argv")
    assert ("mine.yaml" in first["argv"], "--deploy-config" in second["argv"]) == (True, False)
    assert served.left_running() == second["pids"]
    assert said in served.log and "Trying once more, on the safe profile" in served.log
    assert ("in wait_for_the_card" in served.log) == (fault in ("no start", "hang", "watchdog"))
    assert served.end(signal.SIGTERM)[0] == 0


@pytest.mark.parametrize(
    ("fault", "args", "starts", "status", "said"),
    [
        ("crash:latency,safe", [], 2, 1, "The safe profile failed too"),
        ("endless:latency,safe", [], 2, 1, "the model does not stop"),
        ("needs more:latency", ["--no-fallback"], 1, 1, "answered 400"),
        ("", ["--shutdown-timeout", "soon"], 0, 2, "a whole number of seconds"),
        ("silent:safe", ["--profile", "safe"], 1, 1, "silent"),
        ("silent:latency", ["--no-fallback"], 1, 1, "silent"),
        ("silent:latency", ["--strict"], 1, 1, "There is no second try. The option `strict` forbids"),
        ("usage:latency", [], 1, 2, "refused its arguments"),
        ("", ["--headless"], 0, 2, "no API"),
    ],
)
@pytest.mark.heavy
def test_it_gives_up_without_saying_ready(serve, fault, args, starts, status, said):
    served = serve(*args, fault=fault)
    assert served.end() == (status, "")
    assert len(served.events("argv")) == starts and said in served.log.splitlines()[-1]


@pytest.mark.heavy
def test_a_stage_that_dies_later_brings_the_safe_profile(serve):
    served = serve(impatient=True)
    served.process.stdout.readline()
    os.kill(served.events("pids")[0]["pids"][1], signal.SIGKILL)
    assert served.process.stdout.readline().endswith("profile safe\n")
    assert "A stage of the server has died" in served.log


@pytest.mark.parametrize(("state", "said"), [("stuck", "/health says 503"), ("mute", "/health did not end within 2 s")])
@pytest.mark.heavy
def test_a_hang_after_ready_shows_its_stacks_and_the_users_settings_go_on(serve, tmp_path, state, said):
    (tmp_path / "my.yaml").write_text("stages: [{stage_id: 0, max_num_seqs: 99, allowed_media_domains: [a.example]}]")
    served = serve("--canary-timeout", 2, "--deploy-config", tmp_path / "my.yaml", impatient=True)
    served.process.stdout.readline()
    (tmp_path / "my.yaml").unlink()
    (tmp_path / state).touch()
    assert served.process.stdout.readline().endswith("profile safe\n")
    assert said in served.log and "in wait_for_the_card" in served.log
    kept = yaml.safe_load(served.events("config")[1]["config"])
    assert kept == {"stages": [{"stage_id": 0, "allowed_media_domains": ["a.example"]}]}
    assert served.events("argv")[1]["argv"][-1] == "--no-trust-remote-code"


@pytest.mark.parametrize(
    ("told", "timeout", "status"), [("supervisor", 20, 0), ("server", 20, 0), ("supervisor", 0, 143)]
)
@pytest.mark.heavy
def test_a_drain_is_waited_for_as_long_as_it_was_given(serve, told, timeout, status):
    """It lasts longer than the grace, and /health says 503 all the while."""
    served = serve("--shutdown-timeout", timeout, fault="drains:latency", impatient=True, DRAIN="3")
    served.process.stdout.readline()
    os.kill(served.process.pid if told == "supervisor" else served.events("pids")[0]["pids"][0], signal.SIGTERM)
    assert served.end() == (status, "")
    (start,) = served.events("argv")
    assert start["argv"][start["argv"].index("--shutdown-timeout") + 1] == str(timeout)
    assert ("The stacks of" in served.log) == bool(status)


@pytest.mark.parametrize(("fault", "suffix"), [("needs a clip", ""), ("needs more", ", unproved")])
@pytest.mark.heavy
def test_a_healthy_server_of_an_unknown_model_is_not_killed(serve, tmp_path, fault, suffix):
    served = serve(model="someone/base-finetune", fault=f"{fault}:latency", HF_HUB_CACHE=str(tmp_path))
    assert served.process.stdout.readline().endswith(f"profile latency{suffix}\n")
    assert ("Canary streamed" in served.log) == (not suffix)


@pytest.mark.heavy
def test_a_signal_during_the_preflight_is_handled(serve, tmp_path):
    """A container's first process would never get it otherwise."""
    (tmp_path / "npu-smi").write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\nexec sleep 30\n")
    (tmp_path / "npu-smi").chmod(0o755)
    served, deadline = serve(preflight=True), time.monotonic() + 60
    while not (tmp_path / "asked").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    children = psutil.Process(served.process.pid).children()
    assert served.end(signal.SIGTERM) == (128 + signal.SIGTERM, "") and not any(each.is_running() for each in children)


@pytest.mark.heavy
def test_a_second_signal_ends_a_server_that_ignores_the_first(serve):
    served = serve(fault="deaf:latency")
    served.process.stdout.readline()
    assert served.end(signal.SIGINT, signal.SIGINT)[0] == 130


@pytest.mark.heavy
def test_the_server_does_not_outlive_a_killed_supervisor(serve):
    served = serve()
    served.process.stdout.readline()
    server = psutil.Process(served.events("pids")[0]["pids"][0])
    served.process.kill()
    deadline = time.monotonic() + 20
    while server.pid in served.left_running() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert served.events("signal") == [{"signal": signal.SIGTERM}]


@pytest.mark.heavy
def test_another_server_on_the_port_is_not_taken_for_ours(serve):
    with socket.create_server(("127.0.0.1", 0)) as other:
        served = serve("--port", other.getsockname()[1])
        assert served.end() == (2, "")
    assert "already listening" in served.log


@pytest.mark.heavy
def test_doctor_stops_the_start(serve):
    served = serve(preflight=True, TASK_QUEUE_ENABLE="2")
    assert served.end() == (1, "")
    assert "TASK_QUEUE_ENABLE=2" in served.log.splitlines()[-1] and not served.events("argv")


def test_lint_judges_file_and_flags_and_finds_the_devices(npu_smi, monkeypatch, tmp_path):
    npu_smi(A_CARD)
    monkeypatch.setattr(preflight.releases, "installed", lambda name: "0.30.0")
    sizes = "max_num_seqs: 250, gpu_memory_utilization: 0.8, hf_overrides: {cache_positions: 999999}"
    (tmp_path / "my.yaml").write_text(f"stages: [{{stage_id: 0, devices: '1', {sizes}}}]")

    def lint(*args):
        return preflight.lint(BASE, arguments.settings_of([f"--deploy-config={tmp_path}/my.yaml", *args]), Overrides())

    with pytest.raises(InputError, match=r"my\.yaml:1: error: max_num_seqs"):
        lint()
    assert lint("--max-num-seqs", "4", "--max-model-len", "8k") == (1,)
    with pytest.raises(InputError, match="the command line: error: quantization"):
        lint("--max-num-seqs", "4", "--quantization", "fp8")
    assert lint("--max-num-seqs", "4", "--quantization", "ascend", "--forced-aligner", "aligner") == (1,)  # stock


def test_where_the_server_listens(tmp_path):
    (tmp_path / "args.yaml").write_text("port: 9000\nhost: '::'\napi-key: [k]\nssl-certfile: c.pem")
    endpoint = arguments.endpoint_of(arguments.settings_of(["--config", str(tmp_path / "args.yaml"), "--port=9001"]))
    assert (endpoint.url, str(endpoint), endpoint.api_key) == ("https://[::1]:9001", "https://[::]:9001", "k")


@pytest.mark.parametrize(
    ("args", "file", "host"),
    [
        ([], "port: 8000", "127.0.0.1"),
        (["--host", ""], "port: 8000", "127.0.0.1"),
        ([], "host:", "127.0.0.1"),
        ([], "host: 0.0.0.0", "0.0.0.0"),
        (["--host=localhost"], "host: 0.0.0.0", "localhost"),
    ],
)
def test_it_binds_loopback_unless_a_host_is_given(tmp_path, args, file, host):
    (tmp_path / "args.yaml").write_text(file)
    passed = arguments.completed([f"--config={tmp_path}/args.yaml", *args], {})
    assert passed[:2] == ["--config", f"{tmp_path}/args.yaml"]  # vLLM drops the other spelling
    settings = arguments.settings_of(passed)
    assert (settings["host"], str(arguments.endpoint_of(settings))) == (host, f"http://{host}:8000")


@pytest.mark.parametrize("given", [["--hf-overrides", '{"int8": true}'], ["--hf_overrides.int8", "true"]])
def test_lora_joins_the_other_overrides(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    Path("adapter").mkdir()
    passed = arguments.completed([*given, "--uds", "s"], {"lora": "adapter"})
    assert passed[:3] == ["--uds", "s", "--hf-overrides"]
    assert json.loads(passed[3]) == {"int8": True, "lora": f"{tmp_path}/adapter"}


def test_a_half_downloaded_hub_id_may_resume(tmp_path, monkeypatch, caplog):
    home = tmp_path / f"models--{BASE.replace('/', '--')}"
    (home / "snapshots" / "abc").mkdir(parents=True)
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text("abc")
    config = {"model_type": "qwen3_tts", "tokenizer_type": "qwen3_tts_tokenizer_12hz", "tts_model_type": "base"}
    (home / "snapshots" / "abc" / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for others in ("cards", "packages", "environment", "imports"):
        monkeypatch.setattr(f"npu_tts.doctor.{others}.checks", lambda *args: ())
    with caplog.at_level("INFO", "npu_tts"):
        preflight.examine(BASE)
    assert "only partly downloaded" in caplog.text
    with pytest.raises(InputError, match="Doctor found an error"):  # nothing would complete a folder
        preflight.examine(str(home / "snapshots" / "abc"))


@pytest.mark.parametrize(("name", "count"), [("0.6B-CustomVoice", 3), ("1.7B-VoiceDesign", 3), ("VoxCPM1.5", 5)])
def test_only_a_model_that_clones_is_sent_clips(name, count):
    assert (
        len(list(canary.requests(next(model for model in models.every_model() if model.name.endswith(name))))) == count
    )
