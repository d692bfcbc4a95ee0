"""The two ways into vLLM-Omni, `vllm serve` and Python's `Omni(...)`, each stopped once to have its config chosen."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from npu_tts.dryrun.hooks import after_import
from npu_tts.errors import NpuTtsError
from npu_tts.serving import active_release, logger

_COMMAND = "vllm_omni.entrypoints.cli.serve", "OmniServeCommand", "cmd"
_ENGINES = (  # by the first release that has it
    (29, ("vllm_omni.engine.omni_engine_base", "OmniEngineBase", "__init__")),
    (17, ("vllm_omni.engine.async_omni_engine", "AsyncOmniEngine", "__init__")),
    (0, ("vllm_omni.entrypoints.omni", "OmniBase", "__init__")),
)


def watch(release: int) -> None:
    """vLLM-Omni is half imported when this runs, so each way is wrapped once its module is whole."""
    _wrap(*_COMMAND, _command)
    _wrap(*next(place for first, place in _ENGINES if release >= first), _engine)


def _wrap(module_name: str, class_name: str, method: str, wrapper: Callable[[Any], Any]) -> None:
    @after_import(module_name)
    def wrap(module: Any) -> None:
        if active_release() is None:
            return
        owner = getattr(module, class_name, None)
        if method in getattr(owner, "__dict__", ()):
            setattr(owner, method, wrapper(getattr(owner, method)))
        else:
            logger.warning("This vLLM-Omni has no %s.%s, so npu-tts cannot check its config.", class_name, method)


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
                args.explicit_keys = args.explicit_keys - {key} if value is None else args.explicit_keys | {key}
        return stock(args)

    return staticmethod(command)


def _engine(stock: Any) -> Any:
    @functools.wraps(stock)
    def initialise(self: Any, model: str, *args: Any, **settings: Any) -> None:
        from npu_tts.serving import configs

        bundle = configs.without_defaults(vars(settings["engine_args"])) if settings.get("engine_args") else {}
        stock(self, model, *args, **settings | configs.choose(model, bundle | settings, speech_api=False))

    return initialise
