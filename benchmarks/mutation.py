"""Make mutants of a Triton source file: small mechanical changes to its jitted functions."""

import ast
import copy
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_FLIPS: dict[type, type] = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
_OPPOSITES: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
}
_MASK_POSITION = {"tl.load": 1, "tl.store": 2, "gl.load": 1, "gl.store": 2}


class Mutant(NamedTuple):
    name: str  # names the file, the function and the change, but no line number
    start: int  # the characters of the source that it replaces
    end: int
    text: str


def applied(source: str, chosen: Iterable[Mutant]) -> str:
    """Return the source with the chosen changes made. Where two overlap, only one is made."""
    untouched = len(source)
    for mutant in sorted(chosen, key=lambda each: -each.start):
        if mutant.end <= untouched:
            source = source[: mutant.start] + mutant.text + source[mutant.end :]
            untouched = mutant.start
    return source


def mutants(file: str, source: str) -> Iterator[Mutant]:
    tree, seen = ast.parse(source), set[str]()
    lines = source.splitlines(keepends=True)
    for function in tree.body:
        if not isinstance(function, ast.FunctionDef) or "jit" not in "".join(
            map(ast.unparse, function.decorator_list)
        ):
            continue
        for node in (node for statement in function.body for node in ast.walk(statement)):
            for changed in _changes(node):
                assert isinstance(node, ast.expr) and node.end_lineno and node.end_col_offset
                start = len("".join(lines[: node.lineno - 1])) + node.col_offset
                end = len("".join(lines[: node.end_lineno - 1])) + node.end_col_offset
                name = f"{file} {function.name}: {ast.unparse(node)} => {ast.unparse(changed)}"
                while name in seen:
                    name += " (again)"
                seen.add(name)
                yield Mutant(name, start, end, f"({ast.unparse(changed)})")


def _changes(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _FLIPS:
        yield ast.Compare(node.left, [_FLIPS[type(node.ops[0])]()], node.comparators)
    if isinstance(node, ast.BinOp):
        if (
            isinstance(node.right, ast.Constant)
            and node.right.value == 1
            and isinstance(node.op, ast.Add | ast.Sub)
        ):
            yield node.left
        elif type(node.op) in _OPPOSITES:
            yield ast.BinOp(node.left, _OPPOSITES[type(node.op)](), node.right)
    if isinstance(node, ast.Call):
        yield from _call_changes(node, ast.unparse(node.func))


def _call_changes(node: ast.Call, name: str) -> Iterator[ast.expr]:
    if isinstance(node.func, ast.Attribute) and node.func.attr == "to":
        yield node.func.value
    if name in ("tl.minimum", "tl.maximum", "gl.minimum", "gl.maximum"):
        other = "maximum" if name.endswith("minimum") else "minimum"
        yield ast.Call(ast.Attribute(ast.Name(name[:2]), other), node.args, node.keywords)
    if name == "gl.store":
        yield ast.Constant(None)
    if name in ("tl.arange", "gl.arange"):
        yield ast.BinOp(node, ast.Add(), ast.Constant(1))
    if name in _MASK_POSITION:
        unmasked = copy.copy(node)
        unmasked.args, unmasked.keywords = node.args[: _MASK_POSITION[name]], []
        if ast.unparse(unmasked) != ast.unparse(node):
            yield unmasked
