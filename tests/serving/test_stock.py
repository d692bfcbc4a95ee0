"""Where the plugin stands aside."""

import pytest

from tests.budget import exact
from tests.serving.server import frame_cost, serve
from tests.support import dry_run, run, serving_python

pytestmark = pytest.mark.server

CHOICES = """
import importlib, sys
importlib.import_module(sys.argv[2])
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm_omni.config.config_factory import StageConfigFactory
from vllm_omni.engine.omni_engine_base import _event_driven_orch_default_for_pipeline as event_driven
for path in (None, "qwen3_tts.yaml"):
    pipeline = StageConfigFactory.get_pipeline_config(sys.argv[1], False, path)
    name, file = pipeline.model_type, pipeline.default_deploy_config_name.split("/")[-1]
    print("CHOSEN", name, file, event_driven(name))
"""


@pytest.mark.parametrize(
    ("entry", "default"),
    [("cli.serve", "npu_tts_qwen3_tts qwen3_tts_310p.yaml"), ("omni", "qwen3_tts qwen3_tts.yaml")],
)
def test_a_two_stage_file_and_pythons_omni_keep_the_stock_pipeline(checkpoint, tmp_path, entry, default):
    command = serving_python(), "-c", CHOICES, checkpoint(), f"vllm_omni.entrypoints.{entry}"
    done, _ = dry_run(tmp_path, *command, chip="310P", python=serving_python())
    chosen = [line for line in done.stdout.splitlines() if line.startswith("CHOSEN")]
    assert chosen == [f"CHOSEN {default} True", "CHOSEN qwen3_tts qwen3_tts.yaml True"]


def test_off_ascend_the_plugin_changes_nothing():
    program = "import sys, npu_tts.serving as s; s.prepare_dry_run(); s.register(); print(sorted(sys.modules))"
    environment = {"VLLM_PLUGINS": "npu_tts", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "VLLM_NO_USAGE_STATS": "1"}
    modules = run(serving_python(), "-c", program, env=environment).stdout
    assert "'vllm.platforms'" in modules
    assert "vllm_omni" not in modules
    assert "npu_tts.serving.standin" not in modules


def test_stock_is_counted_beside_ours(checkpoint, tmp_path):
    with serve(checkpoint("customvoice", "deep", frames=180), tmp_path, NPU_TTS_DISABLE="1") as server:
        assert "npu-tts is switched off" in server.log
        server.audio(input="Warm", max_new_tokens=3)
        cost = frame_cost(server, input="Hello", voice="ryan")
    print("A frame of stock vLLM-Omni:", cost)
    assert cost["host_launches"] > 100 * exact("customvoice")["host_launches"]
    assert cost["syncs"] > 20 * exact("customvoice")["syncs"]
    assert cost["device_kernels"] > exact("customvoice")["device_kernels"]
