"""Edits a method so that a sum and the norm after it are one call.

Rebinding a global cannot do that, because `a + b` names none.
"""

import ast
import itertools
from dataclasses import dataclass
from typing import Any

from npu_tts.porting.rewriting import blocks, first_step

SYMBOL = "__add_norm__"  # the edited method calls it with (a, b, norm, with_sum)
_NORMALISED = "__normalised__"


def _is_sum(node: Any) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)


def _target(statement: Any) -> str | None:
    single = isinstance(statement, ast.Assign) and len(statement.targets) == 1
    return statement.targets[0].id if single and isinstance(statement.targets[0], ast.Name) else None


class _Fuser(ast.NodeTransformer):
    def __init__(self, owner: str, norms: tuple[str, ...]) -> None:
        self._norms = {f"{owner}.{name}": name for name in norms}
        self._replaced: set[ast.AST] = set()
        self.fused: list[str] = []

    def _is_norm(self, node: Any) -> bool:
        called = isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords
        return called and ast.unparse(node.func) in self._norms

    def _call(self, total: Any, call: Any, with_sum: bool) -> ast.expr:
        self.fused.append(self._norms[ast.unparse(call.func)])
        given = [total.left, total.right, call.func, ast.Constant(with_sum)]
        return ast.copy_location(ast.Call(ast.Name(SYMBOL, ast.Load()), given, []), total)

    def join(self, first: Any, second: Any) -> None:
        """`x = a + b`, and then a statement that calls a norm on x before it does anything else."""
        if not (name := _target(first)) or not _is_sum(first.value):
            return
        call: Any = first_step(second)
        if not self._is_norm(call) or getattr(call.args[0], "id", None) != name:
            return
        with_sum = second.value is not call or _target(second) != name
        names: list[ast.expr] = [ast.Name(each, ast.Store()) for each in (_NORMALISED, name)]
        first.targets = [ast.Tuple(names, ast.Store())] if with_sum else names[:1]
        first.value = self._call(first.value, call, with_sum)
        self._replaced.add(call)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if node in self._replaced:
            return ast.copy_location(ast.Name(_NORMALISED, ast.Load()), node)
        self.generic_visit(node)
        return self._call(node.args[0], node, False) if self._is_norm(node) and _is_sum(node.args[0]) else node


@dataclass(frozen=True)
class AddNormEdit:
    norms: tuple[str, ...]  # attributes of the module

    def __call__(self, function: ast.FunctionDef) -> list[str]:
        """Return the norms whose calls have changed."""
        parameters = function.args.posonlyargs + function.args.args
        fuser = _Fuser(parameters[0].arg if parameters else "", self.norms)
        for block in blocks(function):
            for first, second in itertools.pairwise(block):
                fuser.join(first, second)
        fuser.visit(function)
        return list(dict.fromkeys(fuser.fused))
