"""Edits a method that spells out attention, from the matmul before its softmax to the matmul after it.

Those statements stay as they are. A copy of them runs first, in which each call goes through the swap, and which
changes no variable of the method. So the swap can give up at any step, and the statements then run as before.
"""

import ast
import copy
from collections.abc import Iterable
from typing import Any

from npu_tts.porting.rewriting import blocks, first_step

SYMBOL = "__attention__"
_RESULT = "__attended__"
_FORM = f"""
{_RESULT} = None
if {SYMBOL}.ready():
    try:
        pass
    except Exception as __error__:
        {SYMBOL}.give_up(__error__)
if {_RESULT} is None:
    pass
"""
_OWN_SCOPE = ast.Lambda | ast.comprehension | ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await


def _callee(node: ast.AST) -> str:
    return getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""


def _matmuls(node: ast.AST) -> list[Any]:
    """The outermost comes first."""
    by_sign = ast.MatMult
    return [n for n in ast.walk(node) if isinstance(getattr(n, "op", 0), by_sign) or _callee(n) in ("matmul", "bmm")]


def _has_softmax(node: ast.AST) -> bool:
    return any("softmax" in _callee(each).lower() for each in ast.walk(node))


def _names(nodes: Iterable[ast.AST], *contexts: type) -> set[str]:
    found = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return {each.id for each in found if isinstance(each.ctx, contexts or object)}


def _swap(method: str, *args: ast.expr, keywords: Iterable[ast.keyword] = ()) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(SYMBOL, ast.Load()), method, ast.Load()), [*args], [*keywords])


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _twin(name: str) -> str:
    return f"__twin_{name}__"


class _Copier(ast.NodeTransformer):
    """Makes the copy. It sets the twins of the method's variables, and gives up at any other kind of statement."""

    def __init__(self, written: set[str]) -> None:
        self._written = written

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.stmt) and not self._is_plain(node):
            return ast.copy_location(ast.Expr(_swap("refuse", ast.Constant(f"line {node.lineno}"))), node)
        return ast.copy_location(super().visit(node), node)

    def _is_plain(self, node: Any) -> bool:
        if not isinstance(node, ast.If | ast.Assign | ast.AugAssign | ast.Expr | ast.Assert | ast.Pass):
            return False
        parts = list(ast.walk(node.test if isinstance(node, ast.If) else node))
        stored = (each for each in parts if isinstance(getattr(each, "ctx", None), ast.Store))
        elsewhere = any(isinstance(each, ast.Attribute | ast.Subscript) for each in stored)
        return not elsewhere and not any(isinstance(each, _OWN_SCOPE) for each in parts)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(_twin(node.id), node.ctx) if node.id in self._written else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return _swap("call", node.func, *node.args, keywords=node.keywords)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return _swap("matmul", node.left, node.right) if isinstance(node.op, ast.MatMult) else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _swap("invert", node.operand) if isinstance(node.op, ast.Invert) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        return _swap("equal", node.left, *node.comparators) if [*map(type, node.ops)] == [ast.Eq] else node

    def visit_AugAssign(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        node.value = _swap("in_place", ast.Name(node.target.id, ast.Load()), node.value)
        return node


def _flow(statements: Iterable[ast.AST]) -> tuple[set[str], set[str]]:
    """The names that the statements may read before they set them, and the names that they always set."""
    read: set[str] = set()
    written: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.If):
            body, orelse = _flow(statement.body), _flow(statement.orelse)
            reads, writes = _names([statement.test]) | body[0] | orelse[0], body[1] & orelse[1]
        elif isinstance(statement, ast.Assign):
            reads, writes = _names([statement], ast.Load), _names(statement.targets, ast.Store)
        else:
            reads, writes = _names([statement]), set()
        read, written = read | (reads - written), written | writes
    return read, written


def _shared(function: ast.FunctionDef) -> set[str]:
    """The names that a closure or an outer scope holds. They may be read at any time."""
    found: set[str] = set()
    for node in list(ast.walk(function))[1:]:
        if isinstance(node, ast.Global | ast.Nonlocal):
            found.update(node.names)
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            found |= _names([node])
        elif isinstance(node, ast.GeneratorExp):
            found |= _names([node]) - _names(each.target for each in node.generators)
    return found


def _span(block: list[ast.stmt]) -> tuple[int, int, ast.expr] | None:
    """The statements of the first and the second matmul, and the second matmul."""
    middle = next((i for i, statement in enumerate(block) if _has_softmax(statement)), len(block))
    for end in range(middle, len(block)):
        found = [each for each in _matmuls(block[end]) if end > middle or _has_softmax(each)]
        if found and first_step(block[end], found[0]) == found[0]:
            for start in range(middle, -1, -1):
                if isinstance(block[start], ast.Assign | ast.Return) and set(_matmuls(block[start])) - {found[0]}:
                    return start, end, found[0]
    return None


class _Replacer(ast.NodeTransformer):
    def __init__(self, old: ast.AST) -> None:
        self._old = old

    def visit(self, node: ast.AST) -> ast.AST:
        return ast.copy_location(ast.Name(_RESULT, ast.Load()), node) if node is self._old else super().visit(node)


def _edit_block(function: ast.FunctionDef, block: list[ast.stmt], start: int, end: int, last: ast.expr) -> None:
    own = block[start:end]
    _Replacer(last).visit(block[end])
    written, variables = _names(own, ast.Store), [each for each in ast.walk(function) if isinstance(each, ast.Name)]
    after = {each.id for each in variables if getattr(each, "lineno", 0) > (block[-1].end_lineno or 0)}
    (read, always_set), (read_later, set_later) = _flow([*own, last]), _flow(block[end:])
    kept = sorted(written & (read_later | (after - set_later) | _shared(function)))
    needed = sorted(written & (read | (set(kept) - always_set)))

    copier = _Copier(written)
    fast = [_assign(_twin(name), ast.Name(name, ast.Load())) for name in needed]
    fast += [copier.visit(each) for each in copy.deepcopy(own)]
    outcome = _swap("attend", copier.visit(copy.deepcopy(last)), *(ast.Name(_twin(name), ast.Load()) for name in kept))
    targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in (_RESULT, *kept)]
    fast.append(ast.Assign([ast.Tuple(targets, ast.Store())], outcome))

    form: Any = ast.parse(_FORM).body
    for node in (each for statement in form for each in ast.walk(statement)):
        ast.copy_location(node, last)
    form[1].body[0].body = fast
    form[2].body = [*own, _assign(_RESULT, _swap("checked", last))]
    block[start:end] = form


def attention_edit(function: ast.FunctionDef) -> list[str]:
    """It leaves loops alone, because a twin would outlive its turn there."""
    for block in blocks(function, ast.If | ast.With):
        if span := _span(block):
            _edit_block(function, block, *span)
            return ["attention"]
    return []
