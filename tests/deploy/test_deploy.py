"""The files in deploy/ agree with the code. scripts/check-deploy.sh runs the linters on them."""

import re

import yaml

from npu_tts.cli.serve import serve
from npu_tts.platform.releases import MAIN, RELEASES
from npu_tts.supervisor import Deadlines, arguments, attempt, preflight
from tests.support import ROOT

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
POD = yaml.safe_load((ROOT / "deploy/kubernetes/statefulset.yaml").read_text())["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def given():
    command, *words = CONTAINER["args"]
    assert command == "serve"
    params = serve.make_context("serve", words).params
    return params, arguments.settings_of(params["args"])


def seconds_to_fail(probe):
    return CONTAINER[probe]["periodSeconds"] * CONTAINER[probe]["failureThreshold"]


def test_the_image_has_the_default_release():
    (release,) = (each for each in RELEASES if each.minor == MAIN)
    defaults = dict(re.findall(r"^ARG (\w+)=(.*)", DOCKERFILE, re.MULTILINE))
    assert (defaults["ASCEND_VERSION"], defaults["OMNI_VERSION"]) == (release.ascend, release.omni)


def test_the_image_gets_each_file_that_it_copies():
    copied = {name for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE) for name in line.split()}
    sent = re.findall("^!(.*)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.MULTILINE)
    assert copied == set(sent) and all((ROOT / name).exists() for name in copied)


def test_the_probes_reach_the_server_and_traffic_waits_for_the_canaries():
    endpoint = arguments.endpoint_of(given()[1])
    assert endpoint.host == "0.0.0.0" and CONTAINER["ports"] == [{"name": "http", "containerPort": endpoint.port}]
    paths = [CONTAINER[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
    assert paths == ["/ready", "/ready", "/health"]
    assert [variable["name"] for variable in CONTAINER["env"]] == ["VLLM_API_KEY"]


def test_kubernetes_waits_longer_than_the_supervisor():
    params, settings = given()
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["terminationGracePeriodSeconds"] > int(pause) + arguments.drain_seconds(settings) + attempt.GRACE_SECONDS
    assert seconds_to_fail("startupProbe") > 3 * preflight._IMPORT_SECONDS + Deadlines.start + 7 * Deadlines.canary
    assert seconds_to_fail("livenessProbe") > attempt._SILENCE_SECONDS + attempt._HEALTH_SECONDS
    assert params["no_fallback"], "the liveness probe would end a second try while it starts"


def test_the_self_checks_cache_is_on_the_volume():
    (mount,) = (each["mountPath"] for each in CONTAINER["volumeMounts"] if each["name"] == "cache")
    assert f"NPU_TTS_CACHE={mount}/" in DOCKERFILE
