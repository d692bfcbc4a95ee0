"""Finds out from the source of a Python file which device it asks for."""

import ast
import re
import warnings
from dataclasses import dataclass

_DEVICE = re.compile(r"(cuda|npu)(:(\d*|\{\w*\}|%[ds]))?")


@dataclass(frozen=True)
class DeviceUse:
    cuda: bool = False
    npu: bool = False
    modules: frozenset[str] = frozenset()  # every part of every name that it imports


def device_in(text: object) -> str | None:
    match = _DEVICE.fullmatch(text) if isinstance(text, str) else None
    return match[1] if match else None


def _imported(node: ast.AST) -> list[str]:
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return []
    return ".".join([getattr(node, "module", None) or "", *(alias.name for alias in node.names)]).split(".")


def _choices(node: ast.AST) -> set[str]:
    """The devices that this code chooses. A name in a comparison, a subscript or a list is not a choice."""
    chosen: set[str | None] = set()
    if isinstance(node, ast.Constant):
        chosen.add(device_in(node.value))
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        chosen.add(device_in(node.func.attr))
    elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch.cuda"):
        chosen.add("cuda")
    listed = isinstance(node, ast.Compare | ast.List | ast.Tuple | ast.Set | ast.Subscript)
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.Constant) and (listed or child in getattr(node, "keys", ()))):
            chosen |= _choices(child)
    if "npu" in chosen and isinstance(node, ast.If | ast.IfExp) and "available" in ast.dump(node.test):
        return {"npu"}  # it takes whichever device is available
    return {device for device in chosen if device}


def read(source: bytes) -> DeviceUse:
    if not re.search(rb"cuda|npu\b|vllm", source):
        return DeviceUse()
    try:
        with warnings.catch_warnings(record=True):
            tree = ast.parse(source)
        chosen = _choices(tree)
    except (SyntaxError, ValueError, RecursionError):  # Python will report it when it runs the file
        return DeviceUse()
    modules = frozenset(name for node in ast.walk(tree) for name in _imported(node))
    return DeviceUse("cuda" in chosen, "npu" in chosen, modules)
