import linecache

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as stock

from kvgate.core.errors import Violation
from kvgate.interpreter import sanitizer


@triton.jit
def _copy(source, target, shift, count):
    at = tl.arange(0, 8)
    x = tl.load(source + at + shift, mask=at < count)
    tl.store(target + at, x, mask=at < count)


@triton.jit
def _share(out, HOW: tl.constexpr):
    program = tl.program_id(0)
    if HOW == "add":
        tl.store(out, tl.load(out) + 1)
    elif HOW == "atomic":
        tl.atomic_add(out, 1)
    elif HOW == "same":
        tl.store(out, 5)
    elif HOW == "lanes":
        tl.store(out + tl.arange(0, 2) * 0, tl.arange(0, 2) + 1, mask=program == 0)
    else:
        tl.store(out, program + 1)


def line_of(violation):
    file, line = violation.location.split(":")
    assert file == "tests/interpreter/test_sanitizer.py"
    return linecache.getline(__file__, int(line))


@pytest.mark.parametrize("shift", [-1, 1, 2**40])
def test_a_stray_read_is_stopped_at_its_line(shift):
    with pytest.raises(Violation, match=r"reads element .* of `source`") as caught:
        _copy[(1,)](torch.ones(8), torch.zeros(8), shift, 8)
    assert "tl.load(source" in line_of(caught.value)


def test_a_stray_write_is_stopped_before_it_happens():
    target = torch.zeros(7)
    with pytest.raises(Violation, match="writes element 7 of `target`") as caught:
        _copy[(1,)](torch.ones(8), target, 0, 8)
    assert "tl.store(target" in line_of(caught.value)
    assert not target.any()


def test_landing_in_another_argument_is_still_out_of_bounds():
    source, target = torch.ones(8), torch.zeros(8)
    with pytest.raises(Violation, match="`source`"):
        _copy[(1,)](source, target, (target.data_ptr() - source.data_ptr()) // 4, 8)


@triton.jit
def _structured(source, target, rows, DESCRIPTOR: tl.constexpr):
    if DESCRIPTOR:
        x = tl.make_tensor_descriptor(source, [rows, 8], [8, 1], [4, 8]).load([0, 0])
    else:
        block = tl.make_block_ptr(source, (rows, 8), (8, 1), (0, 0), (4, 8), (1, 0))
        x = tl.load(block, boundary_check=(0,), padding_option="zero")
    tl.store(target, tl.sum(x.to(tl.float32)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("descriptor", [True, False])
def test_descriptors_and_block_pointers_are_watched_too(descriptor):
    if not (descriptor or hasattr(stock, "BlockPointerHandle")):
        pytest.skip("this Triton's interpreter has no block pointers of its own")
    source, target = torch.ones(3, 8, dtype=torch.bfloat16), torch.zeros(1)
    _structured[(1,)](source, target, 3, descriptor)
    assert target.item() == 24
    with pytest.raises(Violation, match="`source`"):
        _structured[(1,)](source, target, 4, descriptor)


def test_masked_lanes_may_point_anywhere():
    target = torch.zeros(3)
    _copy[(1,)](torch.ones(3), target, 0, 3)
    assert target.tolist() == [1, 1, 1]


def test_reading_another_programs_store_is_a_race_but_atomics_are_not():
    out = torch.zeros(1, dtype=torch.int32)
    _share[(3,)](out, "atomic")
    assert out.item() == 3
    with pytest.raises(Violation, match=r"which program \(0, 0, 0\) writes") as caught:
        _share[(3,)](out, "add")
    assert "tl.load(out) + 1" in line_of(caught.value)


@pytest.mark.parametrize(
    ("how", "last", "first"), [("same", 5, 5), ("differ", 2, 1), ("lanes", 2, 1)]
)
def test_conflicting_stores_are_noted_and_can_land_in_either_order(how, last, first):
    sanitizer.conflicts.clear()
    out = torch.zeros(1, dtype=torch.int32)
    _share[(2,)](out, how)
    assert (out.item(), len(sanitizer.conflicts)) == (last, last != first)
    with sanitizer.first_store_wins():
        _share[(2,)](out, how)
    assert out.item() == first
