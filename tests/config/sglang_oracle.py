"""Prints what sglang-omni itself makes of each config in a JSON list on stdin. Runs in the serving environment.

All of sglang-omni is real, on its NPU platform. SGLang needs Triton to be imported and a card to build an engine, so it
is a stand-in: an engine's builder is run as far as the arguments that it would give SGLang.
"""

import contextlib
import importlib.abc
import importlib.machinery
import inspect
import json
import logging
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

TRITON_KERNELS = "sglang_omni.models.qwen3_tts.sampling_kernels_npu"


class StandIn(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("sglang", "xxhash", "torch_npu", "sgl_kernel_npu") or name == TRITON_KERNELS:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            kinds = "npu", "cuda", "cpu", "xpu", "rocm", "musa", "mps", "cuda_alike"
            methods = {f"is_{kind}": lambda self, kind=kind: kind == "npu" for kind in kinds}
            is_class = name[0].isupper() and name.endswith(("Mixin", "Platform", "GraphConfig"))
            setattr(module, name, type(name, (), methods) if is_class else mock.MagicMock(name=name))
            return getattr(module, name)

        module.__getattr__ = attribute


def engine_arguments(factory, kwargs):
    """Runs the engine's factory, with a `build` that stops before the checkpoint is needed."""
    from sglang_omni.scheduling.generation_batch_policy import build_generation_batch_overrides

    def build(self, model_path, *, dtype="bfloat16", server_args_overrides=None, **_):
        self.gpu_id, self.context_length = 0, getattr(self, "context_length", 0) or 8192
        defaults = self.generation_defaults(dtype=dtype)
        overrides = build_generation_batch_overrides(server_args_overrides=server_args_overrides, **defaults)
        self.adjust_overrides(overrides)
        return overrides | {"context": getattr(type(self), "context_length", None)}

    # torch knows no npu device here, and a factory only passes its device on.
    with (
        mock.patch("sglang_omni.scheduling.engine_factory.SGLangGenerationEngineBuilder.build", build),
        mock.patch("sglang_omni.utils.device.torch"),
        mock.patch("sglang_omni.models.zonos2.engine_builder.torch"),
    ):
        return factory(**kwargs)


def load(path):
    """The steps of `sgl-omni serve --config`, as far as they go with no card."""
    from sglang_omni.config import placement, runtime, topology
    from sglang_omni.config.manager import ConfigManager
    from sglang_omni.pipeline.replicas import expand_replica_stages
    from sglang_omni.utils.device import resolve_device_spec
    from sglang_omni.utils.imports import import_string

    config = ConfigManager.from_file(str(path)).config
    processes, stages = topology.compile_logical_processes(config)
    stages, replicas = expand_replica_stages(stages, processes)
    plan = placement.build_stage_placement_plan(config, stages_cfg=stages, replica_instances=replicas.replicas)
    topology.build_process_topology_plan(config, plan, stages_cfg=stages)
    result = {"config": config.model_dump(), "takes": {}, "together": sorted(config.process_local_edges())}
    result["devices"] = {device: sorted(gpu.stage_names) for device, gpu in plan.gpus.items()}
    for stage in config.stages:
        factory, kwargs = import_string(stage.factory_path), runtime.resolve_stage_factory_args(stage, config)
        resolve_device_spec(kwargs.get("device"))
        result["takes"][stage.name] = list(inspect.signature(factory).parameters)
        if stage.engine_stage:
            result["engine"] = engine_arguments(factory, kwargs)
    return result


def facts():
    from sglang_omni.config import schema
    from sglang_omni.models.registry import PIPELINE_CONFIG_REGISTRY, variant_name

    classes = {}
    for entry in PIPELINE_CONFIG_REGISTRY.configs.values():
        variants = getattr(sys.modules[entry.__module__], "Variants", {}).values()
        for name in entry.__name__, *map(variant_name, variants):
            classes[name] = {"architecture": entry.architecture, "keys": list(entry.model_fields)}
    groups = {"stage": schema.StageConfig, "engine": schema.EngineArgs, "factory": schema.FactoryArgs}
    return {"classes": classes} | {name: list(group.model_fields) for name, group in groups.items()}


def main():
    os.environ["SGLANG_OMNI_PLATFORM_SPEC"] = "sglang_omni.platforms.npu.NPUOmniPlatform"
    sys.meta_path.insert(0, StandIn())
    logging.disable(logging.WARNING)
    results = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        for text in dict.fromkeys(json.load(sys.stdin)):
            (path := Path(folder) / "config.yaml").write_text(text)
            try:
                results[text] = load(path)
            except (ValueError, TypeError) as error:
                results[text] = {"refused": str(error)}
        known = facts()
    json.dump({"results": results, "facts": known}, sys.stdout, default=str)


if __name__ == "__main__":
    main()
