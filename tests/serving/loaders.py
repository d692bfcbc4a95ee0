"""Runs inside a release of vLLM-Omni: starts it on each case, and stops it once its own resolver has answered."""

import importlib
import json
import logging
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path

import vllm_omni
from vllm_omni import Omni


class Resolved(BaseException):
    pass


def plain(value):
    if isinstance(value, Enum):
        return value.name
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name, None)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def flat(stage):
    """Up to 0.28 a stage has engine_args. Later it has a typed part for each kind of setting."""
    stage, values = plain(stage), {}
    for name, part in stage.items():
        if isinstance(part, dict) and (name in ("engine_args", "runtime") or name.endswith("_config")):
            values |= {key: value for key, value in part.items() if value is not None}
    return values | {key: value for key, value in stage.items() if key not in values}


def stop_after_resolving():
    for name in ("engine.omni_engine_base", "engine.async_omni_engine", "entrypoints.omni"):
        if importlib.util.find_spec(f"vllm_omni.{name.partition('.')[0]}") and importlib.util.find_spec(
            f"vllm_omni.{name}"
        ):
            module = importlib.import_module(f"vllm_omni.{name}")
            if real := getattr(module, "load_and_resolve_stage_configs", None):
                break

    def resolve(*args, **kwargs):
        from vllm_omni.distributed.omni_connectors import load_omni_transfer_config

        result = real(*args, **kwargs)
        path, stages = result[:2] if isinstance(result, tuple) else (result.config_path, result.stage_configs)
        if importlib.util.find_spec("vllm_omni.deploy"):
            from vllm_omni.engine.stage_init_utils import load_omni_transfer_config_for_model

            transfer = load_omni_transfer_config_for_model(args[0], path)
        else:
            transfer = load_omni_transfer_config(path)
        codes = transfer.connectors.get(("0", "1")) if transfer else None
        raise Resolved({"stages": [flat(stage) for stage in stages], "extra": plain(codes.extra) if codes else {}})

    module.load_and_resolve_stage_configs = resolve


served = {}  # what the API server would read of its arguments


def note_the_servers_arguments():
    from vllm_omni.entrypoints.cli import serve

    real = serve.omni_run_server

    def run(args, **more):
        served["shutdown_timeout"] = getattr(args, "shutdown_timeout", None)
        return real(args, **more)

    serve.omni_run_server = run


def start(case):
    if "argv" not in case:
        Omni(model=case["model"], **case["python"])
    from vllm_omni.entrypoints.cli.main import main  # `vllm` is this on 0.16, and later hands over to it

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    sys.argv = ["vllm", "serve", case["model"], "--omni", "--host", "127.0.0.1", "--port", port, *case["argv"]]
    main()


def outcome(case):
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("npu_tts.serving").addHandler(handler)
    try:
        start(case)
    except Resolved as resolved:
        return resolved.args[0] | {"log": records} | served
    except (Exception, SystemExit) as error:
        return {"error": repr(error), "log": records}
    finally:
        logging.getLogger("npu_tts.serving").removeHandler(handler)


def as_loaded(path):
    """A deploy file after the release's own merging, for an NPU."""
    from vllm_omni.config import stage_config

    try:
        deploy = stage_config._apply_platform_overrides(stage_config.load_deploy_config(path), "npu")
    except NotImplementedError as error:
        return {"error": str(error)}
    return {"stages": plain(deploy.stages), "connectors": deploy.connectors or {}}


if __name__ == "__main__":
    question, reply = map(Path, sys.argv[1:])
    asked = json.loads(question.read_text())
    stop_after_resolving()
    note_the_servers_arguments()
    with_plugin = {name: outcome(case) for name, case in asked["with_plugin"].items()}
    from npu_tts.serving import configs  # not earlier, so that the plugin has had to load it by itself

    configs.choose = lambda *args, **kwargs: {}
    answer = {
        "home": vllm_omni.__file__,
        "with_plugin": with_plugin,
        "cases": {name: outcome(case) for name, case in asked["cases"].items()},
        "loaded": {path: as_loaded(path) for path in asked["load"]},
    }
    if asked["stage_keys"]:
        from vllm_omni.config.omni_config import _STAGE_ENGINE_FIELDS_BY_EXECUTION_TYPE as owned
        from vllm_omni.config.stage_config import StageExecutionType

        answer["stage_keys"] = sorted(owned[StageExecutionType.LLM_AR])
    reply.write_text(json.dumps(answer))
