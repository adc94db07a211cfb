"""kvgate's Triton kernels against the oracle. To test your own kernel, copy this file."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import kvgate
from kvgate import Case
from kvgate.strategies import cases

pytest.importorskip("triton")

from kvgate.adapters.own_sparse import TritonIndexer, TritonSparse
from kvgate.adapters.own_triton import Triton

ATTENTION = ["visibility", "needles", "accuracy", "poison"]


@pytest.mark.parametrize("page_size", [1, 16, 1024])
@given(data=st.data())
def test_every_page_size_gives_the_oracles_answer(page_size, data, device):
    case = data.draw(
        cases(Triton, properties=ATTENTION, attn_types=["decoder"], page_sizes=[page_size])
    )
    kvgate.check_case(Triton(), case, device=device)


@given(case=cases(Triton, properties=ATTENTION, attn_types=["decoder"], page_sizes=[544]))
@example(case=Case(page_size=544, seqs=[(3, 545)]))  # the last key is alone on its page
def test_a_page_need_not_be_a_power_of_two(case, device):
    kvgate.check_case(Triton(), case, device=device)


@given(
    case=cases(
        Triton, properties=ATTENTION, kv_dtypes=["fp8_e4m3", "fp8_e5m2"], attn_types=["decoder"]
    )
)
def test_an_fp8_cache_is_read_with_its_scales(case, device):
    kvgate.check_case(Triton(), case, device=device)


@pytest.mark.parametrize("attn_type", ["decoder", "encoder", "encoder_only", "encoder_decoder"])
@given(data=st.data())
def test_each_attention_type_sees_its_own_keys(attn_type, data, device):
    case = data.draw(cases(Triton, properties=["visibility"], attn_types=[attn_type]))
    kvgate.check_case(Triton(), case, device=device)


@given(case=cases(Triton, properties=["write"]))
def test_the_cache_write_is_exact_and_touches_nothing_else(case, device):
    kvgate.check_case(Triton(), case, device=device)


@pytest.mark.sweep
@pytest.mark.outside_ci
@pytest.mark.parametrize("feature", ["token_sparse", "block_sparse", "context_parallel"])
@given(data=st.data())
def test_a_query_reads_only_its_list_or_its_ranks_keys(feature, data, device):
    case = data.draw(cases(TritonSparse, properties=ATTENTION, requires={feature}))
    kvgate.check_case(TritonSparse(), case, device=device)


@pytest.mark.sweep
@pytest.mark.outside_ci
@given(case=cases(TritonSparse, properties=["write", "accuracy"], requires={"packed_rows"}))
def test_packed_rows_are_written_exactly_and_read_as_stored(case, device):
    kvgate.check_case(TritonSparse(), case, device=device)


@given(case=cases(TritonIndexer))
def test_the_indexer_and_the_compressor_give_the_oracles_answer(case, device):
    kvgate.check_case(TritonIndexer(), case, device=device)


# The whole gate: one test for each property, with its edge cases, in worker processes.
# These take minutes, so `make test` leaves them to `make sweep`.
test_triton = pytest.mark.sweep(kvgate.gate("triton"))
test_triton_sparse = pytest.mark.sweep(kvgate.gate("triton-sparse"))
test_triton_indexer = pytest.mark.sweep(kvgate.gate("triton-indexer"))
