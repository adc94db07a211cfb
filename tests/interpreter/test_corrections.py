from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import kvgate
from kvgate.core.errors import CannotRun
from kvgate.interpreter import autotune, selfcheck
from kvgate.reference.fp8 import FORMATS, quantize
from tests.faults.sound import Online
from tests.helpers import python


@triton.jit
def _apply(x, y, out, OP: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(x + at), tl.load(y + at)
    if OP == "cast":
        result = a
    elif OP == "add":
        result = a + b
    elif OP == "mul":
        result = a * b
    elif OP == "less":
        result = a < b
    elif OP == "floordiv":
        result = a // b
    elif OP == "mod":
        result = a % b
    elif OP == "sum":
        result = tl.sum(a) + b * 0
    elif OP == "and":
        result = a > 0 and not b > 0
    elif OP == "clamp":
        result = tl.clamp(a, -1.0, 1.0)
    elif OP == "pow":
        result = libdevice.pow(a, b)
    else:
        result = libdevice.j0(a)
    tl.store(out + at, result)


def apply(op, x, y=None, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    for _ in range(2):  # the second run takes the shortcuts
        _apply[(1,)](x, x if y is None else y, out, op, len(x))
    return out


def test_the_start_up_check_passes():
    assert selfcheck.failures() == []


@pytest.mark.parametrize("part", ["numerics", "launch", "sanitizer"])
def test_a_correction_that_does_not_take_hold_is_refused(part, tmp_path):
    script = f"""
import os; os.environ["TRITON_INTERPRET"] = "1"
from kvgate import interpreter
from kvgate.interpreter import {part}
{part}.install = lambda: None
interpreter.enable()
"""
    assert "interpreter cannot be corrected" in python("-c", script, cwd=tmp_path).stderr


def test_a_kernel_that_was_defined_first_is_interpreted_too(tmp_path):
    (tmp_path / "late.py").write_text(
        "import torch, triton, triton.language as tl, kvgate.interpreter\n"
        "@triton.jit\n"
        "def twice(x):\n"
        "    return x + x\n"
        "@triton.autotune([triton.Config({})], key=[])\n"
        "@triton.jit\n"
        "def total(x):\n"
        "    tl.store(x, tl.sum(twice(tl.load(x + tl.arange(0, 2)))))\n"
        "kvgate.interpreter.enable()\n"
        "total[(1,)](x := torch.tensor([1.5, 2.0], dtype=torch.bfloat16))\n"
        "print(x.tolist())\n"
    )
    run = python("late.py", cwd=tmp_path)
    assert run.stdout.strip() == "[7.0, 2.0]", run.stderr


@pytest.mark.parametrize("dtype", [*FORMATS, torch.bfloat16], ids=str)
def test_casts_match_torch_both_ways(dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    narrow, wanted = apply("cast", x, dtype=dtype), quantize(x, dtype, 1.0).float()
    for got in (narrow.float(), apply("cast", narrow, dtype=torch.float32)):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def test_bfloat16_is_computed_on_as_numbers():
    x, y = torch.randn(2, 64).bfloat16()
    assert apply("add", x, y).equal(x + y)
    assert apply("mul", x, y).equal(x * y)
    assert apply("less", x, y, torch.bool).equal(x < y)
    assert apply("sum", x)[0] == x.float().sum().bfloat16()


def test_integers_wrap_and_divide_as_in_c():
    x, y = torch.tensor([[-7, 7, 2**30, -1], [2, -2, 4, 16]], dtype=torch.int32)
    assert apply("floordiv", x, y).tolist() == [-3, -3, 2**28, 0]
    assert apply("mod", x, y).tolist() == [-1, 1, 0, -1]
    assert apply("mul", x, y, torch.int64)[2] == 0
    assert apply("mul", x, y.long(), torch.int64)[2] == 2**32


def test_python_operators_act_on_each_element():
    x, y = torch.tensor([[1, 1, 0, 0], [1, 0, 1, 0]])
    assert apply("and", x, y).tolist() == [0, 1, 0, 0]


def test_clamp_drops_nan_as_a_gpu_does():
    assert apply("clamp", torch.tensor([torch.nan, 3.0])).tolist() == [-1, 1]


def test_libdevice_runs_or_says_that_it_cannot():
    x = torch.tensor([2.0, 3.0])
    assert apply("pow", x).tolist() == [4, 27]
    with pytest.raises(CannotRun, match=r"libdevice\.j0"):
        apply("j0", x)


def test_an_autotuned_kernel_runs_each_configuration_that_compiles_by_turns():
    @triton.autotune([triton.Config({"N": n}) for n in (2, 8, 4)], key=[])
    @triton.jit
    def fill(out, value, flag, N: tl.constexpr):
        tl.static_assert(N <= 4)
        tl.store(out + tl.arange(0, N), value * value, mask=flag)

    filled = []
    for turn in range(4):
        autotune.take_turn(turn)
        out = torch.zeros(4, dtype=torch.float64)
        fill[(1,)](out, 1e30, True)
        filled.append(int(out.isinf().sum()))  # a float argument is fp32
    assert filled == [2, 4, 4, 2]


@triton.autotune([triton.Config({"FACTOR": factor}) for factor in (1, 2)], key=[])
@triton.jit
def _scale_first_element(x, FACTOR: tl.constexpr):
    tl.store(x, tl.load(x) * FACTOR)


def test_a_fault_in_a_later_configuration_fails_and_is_named():
    class Tuned(Online):
        def forward(self, b):
            results = super().forward(b)
            _scale_first_element[(1,)](b.output)
            return results

    case = kvgate.Case(property="accuracy", inputs="randn")
    kvgate.check_case(Tuned(), case, device="cpu")
    with pytest.raises(kvgate.Mismatch, match="autotuned: _scale_first_element with FACTOR=2"):
        kvgate.check_case(Tuned(), case.but(autotune=1), device="cpu")


class _Sizes(NamedTuple):
    step: int


_FOUR, _SIZES = tl.constexpr(4), tl.constexpr(_Sizes(3))


@triton.jit
def _with_globals(out):
    at = tl.arange(0, _FOUR)
    tl.store(out + at, _FOUR + at * _SIZES.step)


def test_a_global_constexpr_has_its_fields_and_may_stand_left_of_a_tensor():
    _with_globals[(1,)](out := torch.zeros(4, dtype=torch.int32))
    assert out.tolist() == [4, 7, 10, 13]
