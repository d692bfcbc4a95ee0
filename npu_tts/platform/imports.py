"""Runs a function once another package has been imported.

The dry run uses this in Pythons that lack our dependencies, so it cannot use wrapt.
"""

import importlib.machinery
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from types import ModuleType
from typing import Any

Hook = Callable[[Any], object]


class _Finder:
    def __init__(self, name: str, hook: Hook) -> None:
        self._name, self._hook = name, hook

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_hook(module: ModuleType) -> None:
                with redirect_stdout(sys.stderr):  # torch-npu prints that CANN is missing, into the command's results
                    execute(module)
                self._hook(module)

            spec.loader.exec_module = execute_then_hook  # type: ignore[method-assign]
        return spec


def after_import(name: str) -> Callable[[Hook], Hook]:
    """A decorator. If the module has been imported already, the function runs at once."""

    def register(hook: Hook) -> Hook:
        if name in sys.modules:
            hook(sys.modules[name])
        else:
            sys.meta_path.insert(0, _Finder(name, hook))
        return hook

    return register
