"""Packed rows, against bytes that were worked out from each format's description."""

import struct

import pytest
import torch

from kvgate import RowFormat
from kvgate.reference import packed
from kvgate.reference.formats import NAMED
from kvgate.reference.packed_cache import byte_positions, cache_of


def stored(name, x, layer=1.0):
    return packed.pack(packed.quantize(x, NAMED[name], layer), NAMED[name]).tolist()


@pytest.mark.parametrize(
    ("name", "size"),
    {
        "fp8_ds_mla": 656,
        "fp8_ds_mla_no_rope": 528,
        "fp8_dsv4": 584,
        "fp8_dsv41": 528,
        "nvfp4_ds_mla": 352,
        "nvfp4_dsv41": 288,
        "mxfp4_mla": 272,
        "mxfp4_mla_rope": 400,
        "fp8_indexer": 132,
    }.items(),
)
def test_a_row_has_its_published_size(name, size):
    assert NAMED[name].row_bytes(NAMED[name].head_size) == size


def test_e2m1_ties_go_to_the_even_code_and_even_channels_to_the_low_nibble():
    x = torch.zeros(512)
    x[:10] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0, -0.1, -3.0])
    row = stored("mxfp4_mla", x)
    assert row[:5] == [0x20, 0x42, 0x64, 0x76, 0xD8]
    assert row[256:258] == [127, 127]  # 6 / 6, and a group of zeros


def test_the_656_byte_row_is_codes_then_fp32_scales_then_bf16():
    x = torch.zeros(576)
    x[128], x[129], x[512] = 896, -2, 1.5
    row = stored("fp8_ds_mla", x)
    assert row[128:130] == [0x7E, 0xB8]
    assert bytes(row[512:530]) == struct.pack("<4f", 0, 2, 0, 0) + b"\xc0\x3f"


def test_a_floor_before_dividing_differs_from_one_after():
    assert stored("fp8_dsv4", torch.zeros(512))[576:] == [127 - 22] * 7 + [0]
    assert bytes(stored("fp8_ds_mla_ue8m0", torch.zeros(576))[512:516]) == struct.pack("<f", 2**-13)


def test_the_352_byte_row_stripes_its_scales():
    for group in (1, 4, 30):
        x = torch.zeros(576)
        x[16 * group] = 6
        assert stored("nvfp4_ds_mla", x).index(0x38, 320) == 320 + 8 * (group % 4) + group // 4


def test_four_over_six_takes_the_scale_with_the_smaller_error():
    x = torch.tensor([4.0, 3.0] * 8)  # which 6 and 4.5 would not both fit
    assert stored("nvfp4_4over6", x) == [0x56] * 8 + [0x38]
    assert stored("nvfp4_4over6", x, 0.5)[8] == 0x40
    assert stored("nvfp4", x)[8] == 0x33


def test_tokens_are_interleaved_as_published():
    codes = byte_positions(NAMED["fp8_indexer_shuffled"], 128, 64, 1, "nhd", "key")
    assert codes[21, 0, 35] == 2048 + 256 * 2 + 16 * 5 + 3
    assert codes[21, 0, 128] == 64 * 128 + 4 * 21
    key, value = (
        byte_positions(NAMED["nvfp4_sm100"], 64, 16, 2, "hnd", x) for x in ("key", "value")
    )
    start = 2 * 16 * 32 + 16 * 4  # of the second head's scales
    assert key[6, 1, 32 + 3] == start + 6 * 4 + 3
    assert value[6, 1, 32 + 3] == start + 4 * 4 * 1 + 4 * 3 + 2


@pytest.mark.parametrize("layout", ["nhd", "hnd"])
@pytest.mark.parametrize("name", NAMED)
def test_a_write_reads_back_and_leaves_other_slots_alone(name, layout):
    f, slots = NAMED[name], torch.tensor([17, -1, 3, 31])
    size = f.head_size or 64
    shape = (2, 16, 3) if layout == "nhd" else (2, 3, 16)
    tensor = torch.full((*shape, f.row_bytes(size)), 0x11, dtype=torch.uint8)
    cache, rows = (
        cache_of(tensor, torch.tensor(0.5), "value", layout, f, size),
        torch.randn(4, 3, size),
    )
    cache.write(slots, rows)
    error = (cache.read(slots[slots >= 0]) - rows[slots >= 0]).norm() / rows[slots >= 0].norm()
    assert 0 < error < (0.15 if f.codes == "e2m1" else 0.04)
    assert (cache.stored(torch.tensor([0, 2, 4, 16, 18, 30])) == 0x11).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"codes": "int4"}, "codes cannot be 'int4'"),
        ({"group": 0}, "group cannot be 0"),
        ({"head_size": 100}, "do not fill a head of size 100"),
        ({"order": ("codes", "codes", "tail")}, "once each"),
        ({"code_tile": 16}, "need scales_apart"),
        ({"least_scale": float("nan")}, "least_scale cannot be nan"),
    ],
)
def test_a_format_that_means_nothing_is_refused(change, words):
    with pytest.raises(ValueError, match=words):
        RowFormat(**{"name": "mine", "codes": "e4m3", "group": 32, "scales": "e8m0"} | change)
