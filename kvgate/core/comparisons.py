"""Record the integers that the target's own code compares, divides, or takes the least of.

A kernel changes course where a size passes a threshold, and the threshold is one of those integers.
For the length of one case, each of the target's functions gets a copy of its code in which `a < b`
reads `lt(*note(a, b))`. The operands are evaluated in the same order, so no result changes.
"""

import ast
import builtins
import linecache
import operator
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from kvgate.core.errors import is_library, is_users, place

_RUNTIME = "__kvgate_comparisons__"  # the builtin name through which rewritten code calls back
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.In: "is_in",
    ast.NotIn: "not_in",
}
_DIVISIONS = {ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.RShift: "rshift"}
_FUNCTIONS = ("min", "max", "minimum", "maximum", "cdiv", "divmod")
_MOST_MEMBERS = 16  # `x in sizes` counts as one comparison with each of this many members.
_LARGEST = 2**40  # A larger integer is an address or a sentinel, and not a size.
_OWN_KERNELS = "kvgate.kernels."
_WRAPPERS = (FunctionType, staticmethod, classmethod, type(cache(abs)))


class Site(NamedTuple):
    """One place where two integers meet."""

    place: str  # the file and the line
    text: str  # the expression, as in "keys > 4096"
    relation: str  # a name from the module `operator`, or "" for a division, a min or a max
    part: str = ""  # which element, member or caller this is, if the expression stands for several


class Comparison(NamedTuple):
    site: Site
    left: int
    right: int

    @property
    def gap(self) -> int:
        return self.left - self.right

    @property
    def side(self) -> int:
        """This is -1, 0 or 1, as the left operand is below, at or above the right one."""
        return (self.gap > 0) - (self.gap < 0)


# For each site and side, this keeps the operands that were closest. It is None between cases.
_closest: dict[tuple[Site, int], Comparison] | None = None


def _note(text: str, operation: str, left: Any, right: Any) -> tuple[Any, Any]:
    if _closest is not None and not is_library(frame := sys._getframe(1)):
        for relation, part, *pair in _integer_pairs(operation, left, right):
            if not relation and frame.f_back:  # A helper such as cdiv serves many sizes.
                part = place(frame.f_back, frame.f_back.f_lineno)
            new = Comparison(Site(place(frame, frame.f_lineno), text, relation, part), *pair)
            if abs(new.gap) <= abs(_closest.get((new.site, new.side), new).gap):
                _closest[new.site, new.side] = new
    return left, right


def _integer_pairs(operation: str, left: Any, right: Any) -> Iterator[tuple[str, str, int, int]]:
    """Yield the relation, the part and the operands of each comparison that an operation makes."""
    if operation in ("is_in", "not_in"):
        if type(right) in (tuple, list, set, frozenset, dict) and len(right) <= _MOST_MEMBERS:
            for member in right:
                for _, part, a, b in _integer_pairs("eq", left, member):
                    yield "eq", f"{member} {part}", a, b
    elif type(left) is type(right) is tuple:
        for index, pair in enumerate(zip(left, right, strict=False)):
            for relation, _, a, b in _integer_pairs(operation, *pair):
                yield relation, str(index), a, b
                if a != b:  # Python looks no further either.
                    return
    elif (first := _integer(left)) is not None and (second := _integer(right)) is not None:
        if operation in _COMPARISONS.values():
            yield operation, "", first, second
        else:
            yield "", "", abs(first), 2 ** min(second, 40) if operation == "rshift" else abs(second)


def _integer(value: Any) -> int | None:
    """Return the integer in an int, a constexpr or a tensor of one element, or else None."""
    try:
        # An interpreted Triton scalar of a dtype such as fp32 would be cut down to an integer.
        if isinstance(value, bool) or "fp" in str(getattr(value, "dtype", "")):
            return None
        number = operator.index(value)
    except Exception:  # Each library refuses in its own way.
        return None
    return number if abs(number) < _LARGEST else None


setattr(
    builtins,
    _RUNTIME,
    SimpleNamespace(
        **vars(operator), note=_note, is_in=lambda a, b: a in b, not_in=lambda a, b: a not in b
    ),
)


class Noting(ast.NodeTransformer):
    """Rewrites each comparison, division, min and max so that it notes its two operands."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        operands = [node.left, *node.comparators]
        can_repeat = all(isinstance(x, ast.Name | ast.Attribute) for x in operands[1:-1])
        if len(node.ops) > 1 and can_repeat:  # a < b < c is a < b and b < c.
            links = zip(operands, node.ops, operands[1:], strict=False)
            parts: list[ast.expr] = [_at(node, ast.Compare(a, [op], [b])) for a, op, b in links]
            return self.visit(_at(node, ast.BoolOp(ast.And(), parts)))
        name = _COMPARISONS.get(type(node.ops[0])) if len(node.ops) == 1 else None
        return self._noted(node, name, operands) if name else self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        name = _DIVISIONS.get(type(node.op))
        if name is None:
            return self.generic_visit(node)
        return self._noted(node, name, [node.left, node.right])

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        has_two = len(node.args) == 2 and not any(isinstance(x, ast.Starred) for x in node.args)
        if name in _FUNCTIONS and has_two:
            node.args = [self._operands(node, name, node.args)]
            return node
        return self.generic_visit(node)

    def _noted(self, node: ast.expr, name: str, operands: list[ast.expr]) -> ast.expr:
        return _at(node, ast.Call(_runtime(name), [self._operands(node, name, operands)], []))

    def _operands(self, node: ast.expr, name: str, operands: list[ast.expr]) -> ast.expr:
        arguments = [ast.Constant(ast.unparse(node)), ast.Constant(name)]
        call = ast.Call(_runtime("note"), [*arguments, *map(self.visit, operands)], [])
        return _at(node, ast.Starred(call, ast.Load()))


def _runtime(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(_RUNTIME, ast.Load()), name, ast.Load())


def _at(old: ast.expr, new: ast.expr) -> ast.expr:
    return ast.fix_missing_locations(ast.copy_location(new, old))


# The functions of each file of the target that a case has called, with their rewritten code.
_rewritten: dict[str, list[tuple[FunctionType, CodeType]]] = {}


class Recording:
    """The comparisons of the calls that are made within `during`."""

    def __init__(self) -> None:
        self._closest: dict[tuple[Site, int], Comparison] = {}
        # Each file that a call ran maps to its globals, or to None if it is not the target's.
        self._called: dict[str, Mapping[str, Any] | None] = {}
        self.is_complete = True  # It is false if a call ran a file that was not yet rewritten.

    @property
    def comparisons(self) -> tuple[Comparison, ...]:
        return tuple(sorted(self._closest.values()))

    @contextmanager
    def during(self) -> Iterator[None]:
        global _closest
        swaps = [(f, f.__code__, code) for pairs in _rewritten.values() for f, code in pairs]
        for function, _, code in swaps:
            function.__code__ = code
        tracer, _closest = sys.gettrace(), self._closest
        sys.settrace(self._note_file)
        try:
            yield
        finally:
            sys.settrace(tracer)
            _closest = None
            for function, original, _ in swaps:
                function.__code__ = original
            for file, names in self._called.items():
                if names is not None and file not in _rewritten:
                    _rewritten[file], self.is_complete = list(_rewrite(file, names)), False

    def _note_file(self, frame: FrameType, event: str, argument: object) -> None:
        if (file := frame.f_code.co_filename) not in self._called:
            names = frame.f_globals
            is_target = is_users(frame) or str(names.get("__name__")).startswith(_OWN_KERNELS)
            self._called[file] = names if is_target and not file.startswith("<") else None


def _rewrite(file: str, names: Mapping[str, Any]) -> Iterator[tuple[FunctionType, CodeType]]:
    """Yield the functions and methods that a file defines, each with its rewritten code."""
    for function in dict.fromkeys(_functions_in(names, names.get("__name__"))):
        code = function.__code__
        # The file may have been edited since its import, and then its code must not be used.
        if code.co_filename == file and _codes(file, rewritten=False).get(_key(code)) == code:
            yield function, _codes(file, rewritten=True)[_key(code)]


def _functions_in(names: Mapping[str, Any], module: object) -> Iterator[FunctionType]:
    for value in list(names.values()):
        if issubclass(type(value), type):
            if value.__module__ == module and value.__name__ in names:
                yield from _functions_in(vars(value), None)
            continue
        value = value.fget if type(value) is property else value
        # A static method, a class method, a cache and most decorators name what they wrap.
        while type(value) in _WRAPPERS:
            if type(value) is FunctionType:
                yield value
            value = getattr(value, "__wrapped__", None)


@cache
def _codes(file: str, rewritten: bool) -> dict[tuple[str, int], CodeType]:
    """Compile a file, and return the code of each function in it."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
        waiting = [
            compile(Noting().visit(tree) if rewritten else tree, file, "exec", dont_inherit=True)
        ]
    except SyntaxError:  # The file does not hold the source that was run.
        return {}
    found = {}
    while waiting:
        code = waiting.pop()
        found[_key(code)] = code
        waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_qualname, code.co_firstlineno
