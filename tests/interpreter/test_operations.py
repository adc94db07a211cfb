"""The interpreter gives what a GPU gave, or says that it cannot run the operation."""

import inspect
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import triton
import triton.language as tl

from kvgate.core.errors import CannotRun
from tests.interpreter import operations
from tests.interpreter.operations import DTYPES, OPERATIONS, result_of

UNSUPPORTED = ["tl.map_elementwise(larger, y, z)"]
DIFFERENT = {
    ("x << z", "bool"): "a shift by the whole width is undefined",
    ("x >> z", "bool"): "likewise",
    ("x.to(tl.bfloat16)", "float8_e5m2"): "Triton makes NaN and infinity finite on this GPU",
}
# By the code of a result's type. A GPU sums in another order, and approximates functions.
TOLERANCE = {116: 2**-9, 132: 2e-6, 164: 1e-12}
# The names of triton.language that compute nothing, or that the table does not cover.
NOT_COMPUTED = """assume debug_barrier device_assert device_print max_constancy max_contiguous
static_assert static_print str_to_ty constexpr_type static_range range to_tensor"""
NOT_COVERED = """advance make_block_ptr make_tensor_descriptor load_tensor_descriptor
store_tensor_descriptor dot_scaled inline_asm_elementwise view squeeze unsqueeze atomic_poll
atomic_load atomic_store philox_impl expect_zero"""


@cache
def recorded():
    with np.load(Path(__file__).with_name("on_a_gpu.npz")) as file:
        return dict(zip(file["operations"], file["results"], strict=True))


def differs(operation, dtype, wanted):
    got = result_of(operation, dtype, "cpu")
    if got[0] != wanted[0]:  # a later Triton promotes this operation's operands differently
        assert not triton.__version__.startswith("3.6")
        if wanted[0] < 100:
            return ((got[1:] - wanted[1:]) % 2 ** wanted[0]).any()
    tolerance = max(TOLERANCE.get(x[0], 0) for x in (got, wanted))
    reorders = re.search("sum|cumprod", operation) is not None
    if dtype == "bfloat16" and tolerance == TOLERANCE[116]:
        tolerance = 2**-6 if reorders else 0
    floor = tolerance * (1 if reorders else 0.1)
    return not np.allclose(got[1:], wanted[1:], tolerance, floor, equal_nan=True)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("operation", [x for x in OPERATIONS if x not in UNSUPPORTED])
def test_it_gives_what_a_gpu_gave(operation):
    rows = zip(DTYPES, recorded()[operation], strict=True)
    compiled = {dtype: row for dtype, row in rows if not np.isnan(row[0])}
    wrong = {dtype for dtype, row in compiled.items() if differs(operation, dtype, row)}
    assert compiled
    assert wrong <= {dtype for name, dtype in DIFFERENT if name == operation}


@pytest.mark.parametrize("operation", [*UNSUPPORTED, "libdevice.j0(y)"])
def test_what_it_cannot_run_is_not_blamed_on_the_kernel(operation):
    with pytest.raises(CannotRun, match="use a GPU"):
        result_of(operation, "float32", "cpu")


def test_a_kernels_own_mistake_is_still_its_own():
    with pytest.raises(ValueError, match="incompatible dimensions"):
        result_of("x + lane", "float32", "cpu")


def test_every_operation_is_listed():
    source = inspect.getsource(operations) + " ".join(OPERATIONS)
    listed = {*re.findall(r"tl\.(\w+)", source), *NOT_COMPUTED.split(), *NOT_COVERED.split()}
    values = {name: getattr(tl, name) for name in tl.__all__}
    functions = {name for name, x in values.items() if callable(x) and not inspect.isclass(x)}
    assert functions - listed == set()
