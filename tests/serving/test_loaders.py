"""Our configs, and the plugin, on the real loaders of the tested releases of vLLM-Omni with their real NPU platform."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from npu_tts.config import document, models, omni
from npu_tts.config.omni import chunks, deployment, effective, schema
from npu_tts.platform import hardware
from npu_tts.platform.releases import MAIN, TESTED, WITH_OUR_PIPELINE
from tests.config.samples import A2, QWEN, legacy_text
from tests.support import ROOT, dry_run, python_path, release_home, serving_python, warm_caches

pytestmark = pytest.mark.server

OVERLAYS = {
    "undone": "base_config: {base}\nstages: [{{stage_id: 0, enforce_eager: true, max_num_seqs: 3}}]",
    "nested": "base_config: {base}\nconnectors: {{connector_of_shared_memory: {{extra: {{codec_chunk_frames: 9}}}}}}\n"
    "platforms: {{npu: {{stages: [{{stage_id: 1, max_num_seqs: 5, engine_args: {{max_model_len: 77}}}}]}}}}",
    "dropped": "max_num_seqs: 2\nstages: [{{stage_id: 0, engine_extras: {{seed: 1}}, runtime: {{devices: '3'}}}}]\n"
    "platforms: {{NPU: {{stages: [{{stage_id: 0, seed: 3}}]}}, npu: {{stages: [{{stage_id: '0', seed: 2}}]}}}}",
}
THIN = "stages:\n  - stage_id: 0\n    max_num_seqs: 3\n  - stage_id: 1\n    gpu_memory_utilization: 0.27\n"

DROPPED = {
    "int_8": ("--hf-overrides", '{"int_8": true}'),
    "enable_lora": ("--enable-lora",),
    "load_format": ("--load-format", "dummy"),
    "cpu_offload_gb": ("--cpu-offload-gb", "4"),  # in no table of ours
    "tensor_parallel_size": ("-tp", "2"),
}


class Release:
    def __init__(self, minor, folder, checkpoint):
        self.minor, self.folder, self.home = minor, folder, release_home(minor)
        self.upstream = self.home / "vllm_omni"
        self.qwen, self.voxcpm2 = str(checkpoint()), str(checkpoint("voxcpm2"))
        self.key = "deploy_config" if minor in schema.DEPLOY else "stage_configs_path"
        self.cuda = (
            self.upstream / ("deploy" if minor in schema.DEPLOY else "model_executor/stage_configs") / "qwen3_tts.yaml"
        )

    def write(self, name, text, encoding="utf-8"):
        (self.folder / f"{name}.yaml").write_text(text, encoding)
        return self.folder / f"{name}.yaml"

    def served(self, file=None, *flags, model=None):
        return {
            "model": model or self.qwen,
            "argv": [*([f"--{self.key.replace('_', '-')}", str(file)] if file else []), *flags],
        }

    def python(self, file, model=None, **settings):
        return {"model": model or self.qwen, "python": {self.key: str(file), **settings}}

    def run(self, with_plugin, cases, load):
        """One process answers all questions, because importing vLLM-Omni takes most of the time."""
        question = {"with_plugin": with_plugin, "cases": cases, "load": list(map(str, load))}
        question["stage_keys"] = self.minor == 30
        (self.folder / "in.json").write_text(json.dumps(question))
        environment = os.environ | {"PYTHONPATH": python_path(self.home, ROOT), "HOME": str(self.folder)}
        environment |= warm_caches(self.minor)
        command = serving_python(), "-m", "tests.serving.loaders", self.folder / "in.json", self.folder / "out.json"
        dry_run(self.folder, *command, python=serving_python(), env=environment)
        answer = json.loads((self.folder / "out.json").read_text())
        assert answer["home"].startswith(str(self.upstream))
        return answer


RELEASES = [pytest.param(minor, marks=[pytest.mark.slow] * (minor != MAIN)) for minor in TESTED]


@pytest.fixture(scope="module", params=RELEASES, ids=lambda minor: f"0.{minor}")
def release(request, tmp_path_factory, checkpoint):
    return Release(request.param, tmp_path_factory.mktemp("release"), checkpoint)


def resolutions(release):
    """By name: the checkpoint, and what the resolver writes for it."""
    kinds = [(release.qwen, QWEN), *([(release.voxcpm2, models.find("VoxCPM2"))] * (release.minor >= 20))]
    for folder, model in kinds:
        for chip, profile, devices in [
            ("910B4", "latency", (0,)),
            ("A3", "throughput", (0, 1, 2, 3)),
            ("310P", "safe", (1,)),
        ]:
            overrides = omni.Overrides(profile, devices)
            yield (
                f"{model.kind.stock}-{chip}",
                folder,
                omni.resolve(model, hardware.named(chip), release.minor, overrides),
            )


@pytest.fixture(scope="module")
def without_plugin(release):
    """Under "cases", our pipelines are registered but no config is changed."""
    asked = {
        name: release.python(release.write(name, each.yaml), folder) for name, folder, each in resolutions(release)
    }
    asked["cuda"] = release.python(release.cuda, **({"enforce_eager": True} if release.minor == 16 else {}))
    load = []
    if release.minor in schema.DEPLOY:
        load = [release.write(name, text.format(base=release.cuda)) for name, text in OVERLAYS.items()]
        load += [path for path in sorted((release.upstream / "deploy").glob("*.yaml")) if "${" not in path.read_text()]
        old = document.parse(legacy_text(), "old")
        asked["migrated"] = release.python(
            release.write("migrated", omni.migrate(old, QWEN, A2, release.minor, "new")[0].yaml)
        )
    return release.run(plugin_cases(release), asked, load)


@pytest.fixture(scope="module")
def with_plugin(without_plugin):
    return without_plugin["with_plugin"]


def plugin_cases(release):
    older = release.minor not in schema.DEPLOY
    own = legacy_text(talker={"enforce_eager": None, "max_model_len": 3000}, extra={"codec_left_context_frames": None})
    own = release.write("own", "# 我的配置\n" + (own if older else THIN), "utf-16")
    broken = release.write(
        "broken", legacy_text(talker={"enforce_eager": False}) if older else f"quantization: fp8\n{THIN}"
    )
    lora = {"voxcpm2_runtime_config": {"startup_lora_path": str(release.folder)}}
    newer = {
        "drain": release.served(None, "--shutdown-timeout", "7"),
        "lora": release.served(
            release.write("int8", "stages: [{stage_id: 0, hf_overrides: {int8: true}}]"),
            *("--hf-overrides", json.dumps(lora)),
            *(
                "--stage-overrides",
                '{"0": {"hf_overrides": {"flow_steps": 4}, "default_sampling_params": {"seed": 5}}}',
            ),
            model=release.voxcpm2,
        ),
        "lora on stock": release.served(
            release.write("stock", "pipeline: voxcpm2"),
            *("--hf-overrides.lora", str(release.folder), "--no-trust-remote-code", "--shutdown-timeout", "0"),
            model=release.voxcpm2,
        ),
        **{key: release.served(None, *flags) for key, flags in DROPPED.items()},
    }
    return (newer if release.minor in WITH_OUR_PIPELINE else {}) | {
        "default": release.served(None, "--max-num-seqs", "2"),
        "cuda": release.served(release.cuda),
        "copy": release.served(shutil.copy(release.cuda, release.folder / "copy.yaml")),
        "cuda in python": release.python(release.cuda),
        "own": release.served(own),
        "own in python": release.python(own),
        "broken": release.served(broken),
        "broken in python": release.python(broken),
        "flag": release.served(None, "--quantization", "fp8"),
        "flag in python": release.python(release.cuda, dtype="float32"),
        "graph flag": release.served(own, "--compilation-config", '{"cudagraph_mode": "FULL_DECODE_ONLY"}'),
        "override": release.served(own, "--stage-overrides", '{"1": {"gpu_memory_utilization": 0.99}}'),
    }


def assert_in_effect(got, config, minor):
    wanted = deployment.load(document.parse(json.dumps(config), "config"), minor)
    assert "error" not in got, got
    assert len(got["stages"]) == len(wanted.stages)
    for real, intended in zip(got["stages"], wanted.stages.values(), strict=True):
        for key, value in intended.items():
            found = {inner: real[key].get(inner) for inner in value} if isinstance(value, dict) else real[key]
            assert found == value, key
    intended = effective.codes_connector(wanted).section("extra")
    assert {key: got["extra"].get(key) for key in intended} == intended


def test_what_the_resolver_writes_is_in_effect(release, without_plugin):
    for name, _, resolution in resolutions(release):
        assert_in_effect(without_plugin["cases"][name], resolution.config, release.minor)


def test_a_migrated_file_is_in_effect(release, without_plugin):
    if release.minor in schema.DEPLOY:
        got = without_plugin["cases"]["migrated"]
        assert_in_effect(got, document.read(release.folder / "migrated.yaml"), release.minor)
        assert [stage["gpu_memory_utilization"] for stage in got["stages"]] == [0.3, 0.2]
    else:  # the fault that this all began with
        assert without_plugin["cases"]["cuda"]["stages"][0]["enforce_eager"] is False


def test_we_merge_as_the_loader_does(release, without_plugin):
    assert len(without_plugin["loaded"]) > 20 or release.minor not in schema.DEPLOY
    for path, real in without_plugin["loaded"].items():
        file = document.read(Path(path))
        if "error" in real:
            assert "gpu-runner" in [finding.rule for finding in omni.lint(file, None, A2, release.minor)], path
            continue
        ours = deployment.load(file, release.minor)
        assert ours.connectors == real["connectors"], path
        for stage in real["stages"]:
            theirs = stage.pop("engine_extras") | {key: value for key, value in stage.items() if value is not None}
            mine = ours.stages[theirs.pop("stage_id")]
            inherited = ours.top.pick(schema.PIPELINE_WIDE).without(*theirs)
            defaults = {"num_replicas": 1, "silence_ban_frames": 0}
            theirs = {key: value for key, value in theirs.items() if value is not None}
            assert defaults | mine.without(*inherited) == defaults | theirs, path


def test_the_keys_of_a_stage(release, without_plugin):
    assert set(without_plugin.get("stage_keys", ())) == (schema.STAGE_KEYS if release.minor == 30 else set())


def test_every_bundled_yaml_lints(release):
    paths = [path for path in release.upstream.rglob("*.yaml") if {"deploy", "stage_configs"} & set(path.parts)]
    paths += release.upstream.glob("model_executor/models/*tts*/*.yaml")
    assert len(paths) > 10
    for path in paths:
        for model in (None, QWEN, models.find("VoxCPM2")):
            assert all(f.place.line for f in omni.lint(document.read(path), model, A2, release.minor)), path
    found = omni.lint(document.read(release.cuda), QWEN, A2, release.minor)
    assert [f.rule for f in found if f.severity == "error"] == ["talker-graphs"] * (release.minor == 16)


@pytest.mark.parametrize("name", ["cuda", "copy", "cuda in python"])
def test_a_cuda_yaml_is_replaced(release, with_plugin, name):
    wanted = omni.resolve(QWEN, replace(A2, simulated=True), release.minor, omni.Overrides(stock="python" in name))
    assert wanted.pipeline == ("ours" if release.minor in WITH_OUR_PIPELINE and "python" not in name else "stock")
    assert_in_effect(with_plugin[name], wanted.config, release.minor)
    assert with_plugin[name]["stages"][0]["enforce_eager"] is (release.minor < 24 or wanted.pipeline == "ours")
    assert sum("was replaced" in line for line in with_plugin[name]["log"]) == 1


def test_with_no_file_the_flags_shape_our_config(release, with_plugin):
    assert with_plugin["default"]["stages"][0]["max_num_seqs"] == 2
    wanted = omni.resolve(QWEN, A2, release.minor, omni.Overrides(slots=2))
    assert_in_effect(with_plugin["default"], wanted.config, release.minor)


@pytest.mark.parametrize("name", ["own", "own in python"])
def test_a_users_file_keeps_its_choices_and_gets_ours(release, with_plugin, name):
    talker, vocoder = with_plugin[name]["stages"]
    assert vocoder["enforce_eager"] is True
    assert with_plugin[name]["extra"]["codec_left_context_frames"] == 72
    if release.minor == 16:
        assert (talker["max_model_len"], talker["enforce_eager"]) == (3000, True)
    else:
        assert (talker["max_num_seqs"], vocoder["gpu_memory_utilization"]) == (3, 0.27)
        assert talker["compilation_config"]["cudagraph_mode"] == "PIECEWISE"
        assert talker["gpu_memory_utilization"] < 0.2
        assert chunks.max_rtf(chunks.schedule(with_plugin[name]["extra"], release.minor)[1]) >= 0.75
    hinted = any("stays on them" in line for line in with_plugin[name]["log"])
    assert hinted == (release.minor in WITH_OUR_PIPELINE and name == "own")


def test_an_error_is_refused_with_its_key_and_fix(release, with_plugin):
    key = "enforce_eager" if release.minor == 16 else "quantization"
    refusals = {"broken": "broken.yaml:", "flag": "the command line: error: quantization"}
    if release.minor in schema.DEPLOY:
        refusals["override"] = "the command line: error: gpu_memory_utilization"
    for name, words in refusals.items():
        assert with_plugin[name]["error"] == "SystemExit(2)"
        assert words in with_plugin[name]["log"][-1]
        assert "Fix: " in with_plugin[name]["log"][-1]
    assert f"error: {key}" in with_plugin["broken"]["log"][-1]
    assert f"error: {key}" in with_plugin["broken in python"]["error"]
    assert "the command line: error: dtype" in with_plugin["flag in python"]["error"]


def test_a_flag_that_our_runner_would_drop_is_refused(release, with_plugin):
    for key in DROPPED if release.minor in WITH_OUR_PIPELINE else ():
        assert with_plugin[key].get("error") == "SystemExit(2)", with_plugin[key]
        assert f"the command line: error: {key} " in with_plugin[key]["log"][-1]


def test_the_shutdown_timeout_reaches_the_api_server(release, with_plugin):
    if release.minor in WITH_OUR_PIPELINE:
        assert [with_plugin[name].get("shutdown_timeout") for name in ("drain", "default")] == [7, 30]


def test_a_lora_and_the_overrides_beside_it_reach_the_stage(release, with_plugin):
    if release.minor not in WITH_OUR_PIPELINE:
        return
    (stage,), stock = with_plugin["lora"]["stages"], with_plugin["lora on stock"]
    assert stage["hf_overrides"] == {"chunk_frames": 8, "int8": True, "flow_steps": 4, "lora": str(release.folder)}
    assert stage["default_sampling_params"]["seed"] == 5
    if release.minor < 30:
        assert "cannot merge" in stock["log"][-1]
    else:
        (stage,) = stock["stages"]
        assert stage["hf_overrides"] == {"voxcpm2_runtime_config": {"startup_lora_path": str(release.folder)}}
        assert (stage["trust_remote_code"], stock["shutdown_timeout"]) == (False, 0)


def test_a_graph_mode_on_the_command_line_is_judged(release, with_plugin):
    if release.minor == 16:  # the talker stays eager, so the mode has no effect
        assert with_plugin["graph flag"]["stages"][0]["enforce_eager"] is True
    else:
        wanted = f"the command line: {'error' if release.minor < 30 else 'warning'}: cudagraph_mode is FULL_"
        assert any(wanted in line for line in with_plugin["graph flag"]["log"])
