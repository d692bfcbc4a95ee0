"""Compiles a copy of a method from its edited source. The copy keeps the file's name and its line numbers."""

import ast
import functools
import linecache
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from npu_tts.porting.swap import Declined

Edit = Callable[[ast.FunctionDef], list[str]]  # changes the function in place, and names what it changed
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


def blocks(node: ast.AST, inside: Any = ast.stmt) -> Iterator[list[ast.stmt]]:
    """The lists of statements in a function. Only statements of the type `inside` are entered."""
    for field in ("body", "orelse", "finalbody"):
        if block := getattr(node, field, None):
            for statement in block:
                if isinstance(statement, inside) and not isinstance(statement, _SCOPES):
                    yield from blocks(statement, inside)
            yield block


def _evaluated(node: Any, whole: ast.AST | None) -> Iterator[ast.AST]:
    """The nodes of an expression, in the order that Python finishes them. Other kinds of node are not entered."""
    if node is not whole and isinstance(node, ast.Call | ast.BinOp | ast.Tuple | ast.Attribute | ast.Subscript):
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.expr | ast.keyword):
                yield from _evaluated(part.value if isinstance(part, ast.keyword) else part, whole)
    yield node


def first_step(statement: ast.stmt, whole: ast.AST | None = None) -> ast.AST | None:
    """What a statement does first, apart from looking up names. So that step can be moved to just before it.

    The expression `whole` counts as one step.
    """
    if not isinstance(statement, ast.Assign | ast.Return):
        return None
    lookups = ast.Name | ast.Attribute | ast.Constant
    return next((node for node in _evaluated(statement.value, whole) if not isinstance(node, lookups)), None)


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *node.decorator_list))


def _find(code: CodeType, like: CodeType) -> CodeType | None:
    if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
        return code
    inner = (_find(each, like) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, inner), None)


def edited(code: CodeType, edits: tuple[Edit, ...]) -> tuple[CodeType, list[str]]:
    """The new code, and what the edits changed. The source must first compile to exactly the code that runs."""
    return _edited(code.co_filename, code, edits)  # equal code may come from two files


@functools.cache
def _edited(file: str, code: CodeType, edits: tuple[Edit, ...]) -> tuple[CodeType, list[str]]:
    def compiled() -> CodeType | None:
        return _find(compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True), code)

    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        tree = ast.parse("")
    # The imports and the enclosing class affect the bytecode. The file's other classes and functions do not.
    tree.body = [
        node
        for node in tree.body
        if not isinstance(node, _SCOPES) or _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)
    ]
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    function = next((node for node in functions if _first_line(node) == code.co_firstlineno), None)
    if function is None or compiled() != code:
        raise Declined("the source of its method is missing, or is not the code that runs")
    changed = [name for edit in edits for name in edit(function)]
    return compiled() or code, changed
