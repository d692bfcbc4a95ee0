"""Hooks the two entry points of vLLM-Omni, `vllm serve` and `Omni(...)`, to choose the config before they start."""

import functools
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from npu_tts.config import bundled, models
from npu_tts.errors import NpuTtsError
from npu_tts.platform.imports import after_import
from npu_tts.serving import active_release, logger, register

_COMMAND = "vllm_omni.entrypoints.cli.serve", "OmniServeCommand", "cmd"
_VALIDATION = *_COMMAND[:2], "validate"
_API_SERVER = "vllm_omni.entrypoints.openai.api_server"
_ENGINES = (  # the class to hook from 0.30, from 0.18, and in 0.16
    ("vllm_omni.engine.omni_engine_base", "OmniEngineBase", "__init__"),
    ("vllm_omni.engine.async_omni_engine", "AsyncOmniEngine", "__init__"),
    ("vllm_omni.entrypoints.omni", "OmniBase", "__init__"),
)
# vLLM-Omni passes the explicit arguments on to the stages. From 0.30, an argument that no stage takes stops the start.
_FOR_THE_API_SERVER = ("shutdown_timeout",)


@functools.cache
def hook_targets() -> tuple[tuple[str, str, str], ...]:
    """The two methods to hook, or nothing if either is missing. This reads their source, and imports nothing."""
    engine = next((place for place in _ENGINES if _defines(*place)), None)
    return (_COMMAND, engine) if engine and _defines(*_COMMAND) else ()


def _defines(module: str, owner: str, method: str) -> bool:
    path = bundled.home().parent.joinpath(*module.split(".")).with_suffix(".py")
    body = rf"^class {owner}\b.*\n(?:(?:[ )].*)?\n)*?    def {method}\("
    return path.is_file() and bool(re.search(body, path.read_text(encoding="utf-8"), re.MULTILINE))


def watch() -> None:
    """vLLM-Omni is only partly imported when this runs, so each method is wrapped after its module has loaded."""
    for place, wrapper in zip(hook_targets(), (_command, _engine), strict=False):
        _wrap(*place, wrapper)
    if hook_targets() and _defines(*_VALIDATION):
        _wrap(*_VALIDATION, _validation)
    after_import(_API_SERVER)(_register_in_further_api_servers)


def _register_in_further_api_servers(module: Any) -> None:
    """With --api-server-count, each API server is a new process that looks its pipeline up before it loads plugins."""
    if stock := getattr(module, "omni_run_server_worker", None):

        @functools.wraps(stock)
        def run(*args: Any, **kwargs: Any) -> Any:
            register()
            return stock(*args, **kwargs)

        module.omni_run_server_worker = run


def _wrap(module_name: str, class_name: str, method: str, wrapper: Callable[[Any], Any]) -> None:
    @after_import(module_name)
    def wrap(module: Any) -> None:
        if active_release() is not None:
            owner = getattr(module, class_name)
            setattr(owner, method, wrapper(getattr(owner, method)))


def _validation(stock: Any) -> Any:
    """Upstream asks the hub whether MODEL is a diffusion model. That raises for a file, and for "repository:name"."""

    @functools.wraps(stock)
    def validate(self: Any, args: Any) -> Any:
        name = getattr(args, "model_tag", None) or getattr(args, "model", None) or ""
        path = Path(name).expanduser()
        if not ((path.is_file() and models.found(path)) or models.collection_of(name)):
            return stock(self, args)
        given = args.model, args.model_tag
        with tempfile.TemporaryDirectory(prefix="npu-tts-") as empty:  # upstream takes this for a model's folder
            args.model = args.model_tag = empty
            try:
                return stock(self, args)
            finally:
                args.model, args.model_tag = given

    return validate


def _command(stock: Any) -> Any:
    @functools.wraps(stock)
    def command(args: Any) -> Any:
        from npu_tts.serving import configs

        tracked = hasattr(args, "explicit_keys")
        settings = args.get_explicit_kwargs_dict() if tracked else configs.without_defaults(vars(args))
        try:
            changes = configs.choose(getattr(args, "model_tag", None) or args.model, settings, speech_api=True)
        except NpuTtsError as error:
            logger.error("%s", error)
            sys.exit(2)
        for key, value in changes.items():
            setattr(args, key, value)
            if tracked:
                hidden = value is None or key in _FOR_THE_API_SERVER
                args.explicit_keys = args.explicit_keys - {key} if hidden else args.explicit_keys | {key}
        return stock(args)

    return staticmethod(command)


def _engine(stock: Any) -> Any:
    @functools.wraps(stock)
    def initialise(self: Any, model: str, *args: Any, **settings: Any) -> None:
        from npu_tts.serving import configs

        bundle = configs.without_defaults(vars(settings["engine_args"])) if settings.get("engine_args") else {}
        stock(self, model, *args, **settings | configs.choose(model, bundle | settings, speech_api=False))

    return initialise
