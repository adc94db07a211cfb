import ml_dtypes
import numpy as np
import pytest
import torch

from kvgate.reference import fp8, layouts
from kvgate.reference.cache import Cache, bits

formats = pytest.mark.parametrize("dtype", fp8.FORMATS, ids=str)


def twin(dtype):
    return getattr(ml_dtypes, str(dtype).removeprefix("torch."))


@formats
def test_every_code_means_what_ml_dtypes_says(dtype):
    codes = np.arange(256, dtype=np.uint8)
    ours = fp8.dequantize(torch.from_numpy(codes).view(dtype), 0.5)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(ours.numpy(), codes.view(twin(dtype)).astype(np.float64) / 2)


@formats
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16], ids=str)
def test_every_sixteen_bit_number_rounds_as_in_ml_dtypes(dtype, source):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source)
    x, largest = x[~x.isnan()], float(ml_dtypes.finfo(twin(dtype)).max)
    theirs = (x.double().numpy() / 4).clip(-largest, largest).astype(twin(dtype))
    np.testing.assert_array_equal(bits(fp8.quantize(x, dtype, 4.0)).numpy(), theirs.view(np.uint8))


def test_scales_are_ignored_without_quantisation():
    x = torch.tensor([3.0], dtype=torch.bfloat16)
    assert fp8.dequantize(fp8.quantize(x, torch.bfloat16, 7.0), 9.0).item() == 3


def test_minus_one_and_rows_past_the_mapping_write_nothing():
    tensor = torch.zeros(2, 3, 1, 1)
    Cache.of(tensor, "key").write(
        torch.tensor([4, -1, 0]), torch.tensor([1.0, 2, 3, 4]).view(4, 1, 1)
    )
    assert tensor.flatten().tolist() == [3, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("layout", "part", "shape", "index"),
    [  # of page 2, slot 13, head 1, channel 21, with x = 8
        ("nhd", "key", (3, 16, 2, 24), (2, 13, 1, 21)),
        ("hnd", "value", (3, 2, 16, 24), (2, 1, 13, 21)),
        ("vectorized", "key", (3, 2, 3, 16, 8), (2, 1, 2, 13, 5)),
        ("vectorized", "value", (3, 2, 2, 24, 8), (2, 1, 1, 21, 5)),
        ("rocm", "key", (3, 2, 3, 16, 8), (2, 1, 2, 13, 5)),
        ("rocm", "value", (3, 2, 24, 16), (2, 1, 21, 13)),
    ],
)
def test_an_element_lands_where_its_layout_says(layout, part, shape, index):
    assert layouts.shape(layout, part, torch.float16, 3, 16, 2, 24) == shape
    tensor, row = (
        torch.zeros(shape, dtype=torch.float16),
        torch.zeros(1, 2, 24, dtype=torch.float16),
    )
    row[0, 1, 21] = 1
    cache, slot = Cache.of(tensor, part, layout=layout), torch.tensor([2 * 16 + 13])
    cache.write(slot, row)
    assert tensor.nonzero().tolist() == [list(index)]
    assert cache.read(slot).equal(row.double())


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16], ids=str)
def test_every_sixteen_bit_number_rounds_to_int8_as_in_numpy(source):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source)
    x = x[~x.isnan()]
    theirs = np.rint(x.double().numpy() / 0.25).clip(-128, 127).astype(np.int8)
    codes = fp8.quantize(x, torch.int8, 0.25)
    np.testing.assert_array_equal(codes.numpy(), theirs)
    np.testing.assert_array_equal(fp8.dequantize(codes, 0.25).numpy(), theirs / 4)


@pytest.mark.parametrize(("dtype", "largest"), [(torch.int8, 127), (torch.float8_e4m3fn, 448)])
def test_each_head_of_each_token_gets_the_scale_that_fills_the_format(dtype, largest):
    rows = torch.tensor([[[4.0, -1.0], [0.0, 0.0]], [[-0.5, 0.125], [7.0, 28.0]]])
    tensor, scales = torch.zeros(2, 3, 2, 2).to(dtype), torch.full((2, 3, 2), 9.0)
    cache, slots = Cache.of(tensor, "key", scales), torch.tensor([5, 1])
    cache.write(slots, rows)
    wanted = torch.full((2, 3, 2), 9.0)
    wanted[1, 2] = torch.tensor([4 / largest, 1e-6])
    wanted[0, 1] = torch.tensor([0.5 / largest, 28 / largest])
    torch.testing.assert_close(scales, wanted)
    quarter = round(largest / 4)
    assert tensor.float()[1, 2].tolist() == [[largest, -quarter], [0, 0]]
    assert tensor.float()[0, 1].tolist() == [[-largest, quarter], [quarter, largest]]
    torch.testing.assert_close(cache.read(slots), rows.double(), rtol=0.01, atol=0)
