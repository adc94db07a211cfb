"""Rewrite an interpreted kernel so that it records its branches and its comparisons."""

import ast
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from triton.runtime import interpreter as stock

from kvgate.core import launches
from kvgate.core.comparisons import Noting
from kvgate.core.errors import is_library_file
from kvgate.core.launches import Branch

_branches: list[Branch] = []  # a kernel's code names each by its index


def _mark(block: list[ast.stmt], branch: Branch, file: str) -> None:
    for statement in block:
        if not isinstance(statement, ast.If | ast.While | ast.For):
            continue
        sides = [statement.body]
        if isinstance(statement, ast.If):
            sides.append(statement.orelse)
        for side in sides:
            place = _lines(file, side) if side else f"{file}:{statement.lineno} (else)"
            branch.inner.append(Branch(place))
            _mark(side, branch.inner[-1], file)
    block.insert(0, ast.parse(f"_kvgate_enter({len(_branches)})").body[0])
    _branches.append(branch)


def _lines(file: str, block: list[ast.stmt]) -> str:
    first, last = block[0].lineno, block[-1].end_lineno or 0
    return f"{file}:{first}-{last}" if last > first else f"{file}:{first}"


def install() -> None:
    transform = stock.FunctionRewriter._transform_ast

    def marked(self: Any, source: str) -> Any:
        tree = transform(self, source)
        if not is_library_file(self.filename):
            file, body = Path(self.filename).name, tree.body[0].body
            _mark(body, Branch(f"{file} {self.fn.__name__}"), file)
        return tree

    stock.FunctionRewriter._transform_ast = marked
    as_compiled = stock.FunctionRewriter.ast_transformer.visit
    stock.FunctionRewriter.ast_transformer = SimpleNamespace(
        visit=lambda tree: as_compiled(Noting().visit(tree))
    )
    # The rewriter copies its module's globals into the kernel's.
    stock._kvgate_enter = lambda index: launches.entered.add(_branches[index])
