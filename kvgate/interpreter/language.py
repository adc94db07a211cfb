"""Give Python constructs and library calls the meaning that they have in compiled code."""

import ast
import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.hip import libdevice as hip_libdevice
from triton.runtime import interpreter as stock

from kvgate.core.errors import CannotRun
from kvgate.interpreter.numerics import EMULATED, Handle, decode, encode

_AS_IN_NUMPY = """abs ceil copysign cos cosh exp exp2 expm1 floor fmod isinf isnan log log10 log1p
log2 rint signbit sin sinh sqrt tan tanh trunc"""
_LIBDEVICE: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "sin", "tan", "tan2")},
    "div_rn": np.divide,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "fast_tanhf": np.tanh,
    "fma": lambda x, y, z: x.astype(np.float64) * y + z,
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "nearbyint": np.rint,
    "pow": np.power,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x.astype(np.float64))),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def scalar(value: float, dtype: Any) -> Any:
    if dtype.is_floating():
        return tl.tensor(encode(np.array([value]), dtype), dtype)
    return tl.tensor(Handle(np.array([value], stock._get_np_dtype(dtype)), dtype), dtype)


def _loop(make_range: Callable[..., range], *bounds: Any, **options: Any) -> Iterator[Any]:
    """Yield a loop's indices as machine integers, which overflow as they do on a GPU."""
    wide = any(isinstance(x, tl.tensor) and x.dtype.primitive_bitwidth == 64 for x in bounds)
    for index in make_range(*bounds, **options):
        yield scalar(index, tl.int64 if wide or index >= 2**31 else tl.int32)


def _logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Apply `and` or `or` to each element of a tensor. Only constants short-circuit."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    combine = tl.tensor.logical_and if is_and else tl.tensor.logical_or
    return reduce(combine, tensors) if tensors else value


def _field(constant: Any, name: str) -> Any:
    """Return a field of a named tuple or a dataclass that a global constexpr holds."""
    value = vars(constant).get("value")
    if name not in (*getattr(value, "_fields", ()), *getattr(value, "__dataclass_fields__", ())):
        raise AttributeError(f"'constexpr' object has no attribute {name!r}")
    return getattr(value, name)


def _new_constant(cls: type, value: Any = None) -> Any:
    """Make a constexpr, but leave a tensor unwrapped, so that `CONSTANT * tensor` is a tensor."""
    return value if isinstance(value, tl.tensor) else object.__new__(cls)


def _negate(x: Any) -> Any:
    return x == 0 if isinstance(x, tl.tensor) else not x


def _min_or_max(function: Any, *values: Any, **options: Any) -> Any:
    """Apply Python's `min` or `max` to each element, unless the module has rebound the name."""
    if function in (min, max) and any(isinstance(x, tl.tensor) for x in values):
        return reduce(partial(tl.minimum if function is min else tl.maximum, **options), values)
    return function(*values, **options)


class _AsCompiled(ast.NodeTransformer):
    """Rewrites `range`, `and`, `or`, `not`, `min` and `max` as calls of the functions above."""

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        call = node.iter
        if isinstance(call, ast.Call) and ast.unparse(call.func).split(".")[-1] == "range":
            node.iter = _helper("loop", call, [call.func, *call.args], call.keywords)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, value) for value in node.values]
        return _helper("logical", node, [ast.Constant(isinstance(node.op, ast.And)), *operands], [])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _helper("negate", node, [node.operand], []) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
            return _helper("pick", node, [node.func, *node.args], node.keywords)
        return node


def _helper(name: str, at: ast.expr, args: list[ast.expr], keywords: list[ast.keyword]) -> ast.expr:
    function = ast.Attribute(ast.Name("_kvgate", ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, args, keywords), at)


def _library_call(name: str, *args: Any, **_: Any) -> Any:
    if name not in _LIBDEVICE:
        _unsupported(f"libdevice.{name}")
    x, *others = (stock.interpreter_semantic.to_tensor(arg) for arg in args)
    for other in others:
        x = stock.interpreter_semantic.broadcast_impl_value(x, other)[0]
    values = _LIBDEVICE[name](decode(x.handle), *(decode(other.handle) for other in others))
    dtype = tl.int64 if name == "llrint" else x.dtype
    if values.dtype == bool:
        dtype = tl.int32 if name == "signbit" else tl.int1
    result_type = x.type.with_element_ty(dtype) if x.type.is_block() else dtype
    return tl.tensor(encode(values, dtype), result_type)


def _unsupported(what: str, *args: Any, **kwargs: Any) -> None:
    raise CannotRun(f"the kernel uses {what}, which the interpreter cannot run: use a GPU")


def install() -> None:
    # Triton 3.6 would give each operation a semantic of its own, whose steps cannot be recorded.
    stock.TritonSemantic = lambda builder: stock.interpreter_semantic
    # The stock interpreter patches `tl` before every call, and restores it afterwards. A process
    # that never compiles can leave it patched.
    stock._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    tl.constexpr.__getattr__, tl.constexpr.__new__ = _field, staticmethod(_new_constant)
    to_ir = tl.dtype.to_ir
    tl.dtype.to_ir = lambda self, builder: self if self.name in EMULATED else to_ir(self, builder)

    # The rewriter copies its module's globals into the kernel's.
    stock._kvgate = SimpleNamespace(loop=_loop, logical=_logical, negate=_negate, pick=_min_or_max)
    rewrite = stock.FunctionRewriter.ast_transformer.visit
    stock.FunctionRewriter.ast_transformer = SimpleNamespace(
        visit=lambda tree: rewrite(_AsCompiled().visit(tree))
    )

    for module in (libdevice, cuda_libdevice, hip_libdevice):
        for name, _ in inspect.getmembers(module, inspect.isfunction):
            setattr(module, name, partial(_library_call, name))
    tl.inline_asm_elementwise = partial(_unsupported, "inline assembly")
    # Launches run one after another, so there is never an earlier one to wait for.
    tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda: None
