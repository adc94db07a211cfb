"""The stand-in runner of `vllm/NAME` gives a backend what vLLM's real model runner gives it."""

import dataclasses
from contextlib import contextmanager
from unittest import mock

import pytest

from kvgate import Case
from kvgate.adapters import loading
from kvgate.engines.vllm import scheduler, variants
from kvgate.properties import operations
from tests import helpers
from tests.helpers import ROOT, needs_triton

PEERS = ROOT / ".venv/peers"
pytestmark = [
    needs_triton,
    pytest.mark.skipif(not (PEERS / "vllm").is_dir(), reason="vLLM is not unpacked"),
]

TRACE = Case(
    property="history",
    seqs=[(25, 29), (9, 14), (21, 21)],
    requests=[{}, {"arrives": 1}, {"arrives": 2}],
    step_tokens=24,
)
ADDRESSES = ("block_table_tensor", "slot_mapping", "req_idx")  # Each runner chooses its own.


def plain(name, value):
    if not hasattr(value, "tolist"):
        return value
    return value.dtype, len(value) if name in ADDRESSES else value.tolist()


@contextmanager
def recording():
    """Yield a list that gains the fields of the common metadata of each step."""
    from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder as Builder

    build, steps = Builder.build, []

    def recorded(self, common_prefix_len, common_attn_metadata, *args, **kwargs):
        names = [field.name for field in dataclasses.fields(common_attn_metadata)]
        steps.append({name: plain(name, getattr(common_attn_metadata, name)) for name in names})
        return build(self, common_prefix_len, common_attn_metadata, *args, **kwargs)

    with mock.patch.object(Builder, "build", recorded):
        yield steps


def differences(is_spoilt):
    """Return the fields in which the two runners differ, in any step of the trace."""
    engine = loading.load("vllm/engine", str(PEERS))
    layer = loading.load("vllm/TRITON_ATTN", str(PEERS))
    with recording() as real:
        steps = [x.chunks for x in engine.serve(operations.of(TRACE).build(TRACE)) if x.chunks]
    order = (lambda requests, drafts: requests) if is_spoilt else scheduler.shortest_first
    with recording() as stood_in, mock.patch.object(scheduler, "shortest_first", order):
        for chunks in steps:
            seqs = [(len(chunk.tokens), chunk.positions[-1] + 1) for chunk in chunks]
            longest_first = sorted(seqs, key=lambda seq: -seq[0])
            variant = variants.PROMPT_ENDS if (1, TRACE.seqs[0][0]) in seqs else None
            case = Case(seqs=longest_first, head_size=32, variant=variant)
            assert helpers.verdict(layer, case).status == "passed"
    pairs = zip(real, stood_in, strict=True)
    return {name: (x[name], y[name]) for x, y in pairs for name in x if x[name] != y[name]}


def test_both_runners_give_the_same_metadata(process):
    assert process.submit(differences, False).result() == {}


def test_a_runner_that_keeps_the_order_of_the_case_would_be_noticed(process):
    assert "seq_lens" in process.submit(differences, True).result()


def has_a_short_draft_with_too_large_a_bound():
    engine = loading.load("vllm/engine", str(PEERS))
    seqs = [(5, 11), (6, 12), (4, 10)]
    trace = Case(property="history", seqs=seqs, step_tokens=10, drafts=3, async_scheduling=True)
    with recording() as steps:
        list(engine.serve(operations.of(trace).build(trace)))
    return any(
        step["query_start_loc"][1] == [0, 4, 8, 10]
        and step["seq_lens_cpu_upper_bound"][1][2] > step["seq_lens"][1][2]
        for step in steps
    )


def test_the_real_runner_also_overstates_a_request_whose_drafts_were_cut(process):
    """The stand-in makes such steps, and a finding in TRITON_MLA rests on them."""
    assert process.submit(has_a_short_draft_with_too_large_a_bound).result()
