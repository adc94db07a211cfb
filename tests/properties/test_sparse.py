"""Lists of keys, packed rows, ranks and the indexer, in the gate and in its files."""

import dataclasses
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import kvgate
from kvgate import Capabilities, Case, RowFormat
from kvgate.adapters.oracle import Reference
from kvgate.properties.ops.attention.features import sparse
from kvgate.properties.ops.attention.inputs import captured
from kvgate.properties.ops.attention.inputs.build import build
from kvgate.properties.ops.attention.memory.placed import PlacedBatch
from kvgate.properties.ops.indexer.operation import selection_fault
from kvgate.properties.search import suite
from kvgate.properties.spec import casefile, declaration
from tests.faults import in_sparse
from tests.helpers import codes, verdict

MINE = RowFormat(
    name="mine", codes="e4m3", group=16, scales="e8m0", order=("scales", "codes", "tail")
)
LATENT = {"latent": True, "head_size": 576, "value_size": 512, "gqa_ratio": 4, "dtype": "bf16"}
DENSE = {"property": "accuracy", "inputs": "randn", "seqs": [(1, 90), (5, 37)]}
NO_WRITE = dict.fromkeys(("key", "value", "slot_mapping"))
STEPS = {
    "tokens": Case(**DENSE, **LATENT, topk=16, row_format="fp8_ds_mla", hazards=["index_gaps"]),
    "blocks": Case(**DENSE, topk=2, topk_block=16, kv_heads=2, sinks=True),
    "own format": Case(**DENSE, row_format=MINE, kv_heads=2),
    "scales apart": Case(**DENSE, row_format="nvfp4_sm100", k_scale=0.3, v_scale=2.0, kv_heads=2),
    "flags": Case(**DENSE, causal=False, causal_flags=True),
    "ranks": Case(**DENSE, cp_ranks=3, cp_rank=2, cp_interleave=4),
}


def served(case):
    """The oracle's output, and the batch as `assert_close` takes it."""
    batch, oracle = PlacedBatch(case, build(case), "nhd", "cpu").batch, Reference()
    oracle.update_cache(batch)
    output, lse = oracle.forward(batch)
    return output, {name: x for name, x in vars(batch).items() if name != "output"} | {"lse": lse}


@pytest.mark.parametrize("name", STEPS)
def test_assert_close_passes_the_answer_and_fails_another(name):
    output, given = served(STEPS[name])
    kvgate.assert_close(output, **given)
    with pytest.raises(kvgate.Mismatch):
        kvgate.assert_close(output * 1.1, **given)


def test_slots_need_no_table_and_a_dropped_key_is_named_by_its_page():
    output, given = served(STEPS["tokens"])
    names = "query", "key_cache", "row_format", "latent", "topk_slots"
    given = {name: given[name] for name in names} | {"row_format": "fp8_ds_mla"}
    kvgate.assert_close(output, **given)
    slots = given["topk_slots"].clone()
    unread = next(x for x in range(90) if x not in slots[0])
    slots[0, 0, int((slots[0, 0] < 0).nonzero()[0])] = unread
    with pytest.raises(kvgate.Mismatch, match=f"page {unread // 16}, offset {unread % 16}"):
        kvgate.assert_close(output, **given | {"topk_slots": slots})


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("tokens", {"row_format": None}, "give row_format"),
        ("tokens", {"row_format": "mxfp4_mla_rope"}, "a row of mxfp4_mla_rope is 400 bytes"),
        ("tokens", {"row_format": "fp8_ds_mal"}, "fp8_ds_mla"),
        ("blocks", {"topk_indices": torch.zeros(6, 3, 2, dtype=torch.int32)}, "2 KV heads"),
        ("blocks", {"topk_indices": torch.zeros(2, 2, 2, dtype=torch.int32)}, "2 rows for 6"),
        ("ranks", {"global_seq_lens": None}, "need each other"),
        ("ranks", {"seq_lens": torch.tensor([90, 37])}, "give different lengths"),
        ("ranks", {"global_seq_lens": [96, 37], **NO_WRITE}, "rank 2 holds 32 of its 96"),
        ("blocks", {"slot_mapping": [-1] * 5 + [0]}, "gives token 0 no slot"),
        ("tokens", {"topk_slots": torch.zeros(6, 16).int()}, "name different keys"),
    ],
)
def test_arguments_that_do_not_fit_are_named(name, change, words):
    output, given = served(STEPS[name])
    with pytest.raises(ValueError, match=words):
        kvgate.assert_close(output, **given | change)


@pytest.mark.parametrize("name", [name for name in STEPS if name != "ranks"])
def test_a_capture_replays_with_its_own_lists_and_format(name, tmp_path):
    output, given = served(STEPS[name])
    kvgate.capture(tmp_path / "step.safetensors", output, **given)
    case, _, recorded = captured.load(tmp_path / "step.safetensors")
    assert (case.features, case.row_format) == (STEPS[name].features, STEPS[name].row_format)
    replayed = torch.cat([each.attend().output for each in build(case).sequences])
    torch.testing.assert_close(replayed.float(), recorded.float(), atol=0.03, rtol=0.03)
    assert verdict(Anything(), case).status == "passed"


class Anything(Reference):
    capabilities = replace(
        Reference.capabilities, row_formats=[MINE, *Reference.capabilities.row_formats]
    )


@pytest.mark.parametrize("name", STEPS)
def test_a_case_survives_its_file_and_its_repr(name, tmp_path):
    (tmp_path / "case.json").write_text(casefile.dumps(STEPS[name]))
    assert casefile.load(tmp_path / "case.json") == eval(repr(STEPS[name])) == STEPS[name]


def test_a_format_of_ones_own_is_declared_drawn_and_kept_in_a_pack():
    c = Capabilities(row_formats=[MINE])
    assert declaration.from_fields(declaration.to_fields(c)) == c
    drawn = suite.suite(c, lambda _: None, "write", suite.PROFILES["edges", False], 0).cases
    assert {case.row_format for case in drawn} == {None, MINE}


def test_none_of_it_reaches_a_backend_that_does_not_declare_it():
    for case in STEPS.values():
        assert Capabilities(features={"mla", "sinks", "non_causal"}).reasons_against(case)
    narrow = Capabilities(features={"block_sparse"}, topk_blocks=[128], row_formats=["nvfp4"])
    assert "topk_block 16 is not declared" in narrow.reasons_against(STEPS["blocks"])
    assert "the row format mine is not declared" in narrow.reasons_against(STEPS["own format"])


def test_each_assumption_about_lists_holds_in_what_is_drawn():
    def every_list(*assumes):
        c = Capabilities(requires={"token_sparse"}, assumes=assumes)
        profile = suite.PROFILES["quick", False]._replace(layers=8)
        for case in suite.suite(c, lambda _: None, "needles", profile, 0).cases:
            for seq, (queries, keys) in enumerate(case.seqs):
                for query, (row,) in enumerate(sparse.lists(case, seq) if keys else ()):
                    yield row, row[row >= 0], keys - queries + query + 1

    claims = {
        "sorted_indices": lambda row, named, seen: (np.diff(named) >= 0).all(),
        "distinct_indices": lambda row, named, seen: len({*named}) == len(named),
        "compact_lists": lambda row, named, seen: (row[: len(named)] >= 0).all(),
        "full_lists": lambda row, named, seen: len(named) == min(len(row), seen),
        "no_empty_rows": lambda row, named, seen: len(named),
    }
    unassuming = list(every_list())
    assert all((named < seen).all() for _, named, seen in unassuming)
    for name, holds in claims.items():
        assert not all(itertools.starmap(holds, unassuming)), name
        assert all(itertools.starmap(holds, every_list(name))), name


def test_exactly_the_selections_that_the_limits_allow_pass():
    logits, limit = torch.tensor([5.0, 3.0, 2.9, 2.0]), torch.tensor([0, 0.06, 0.06, 0.5])
    pairs = itertools.product(range(-2, 6), repeat=2)
    passing = {pair for pair in pairs if not selection_fault(torch.tensor(pair), logits, limit)}
    assert passing == {(0, 1), (1, 0), (0, 2), (2, 0)}
    assert not selection_fault(torch.tensor([3, -1, 0, 2, 1, -1]), logits, limit)


@pytest.mark.parametrize(
    "fields",
    [
        {"hazards": ["shared_prefix", "shuffled_pages"], "seqs": [(1, 70), (2, 70)]},
        {"property": "merge_ranks", "inputs": "randn", "merged_ranks": 2, "seqs": [(3, 3)]},
        {"property": "life_cycle", "script": ["admit 0 40", "fork 0 1 37", "step 0:1 1:3"]},
        {"property": "reuse", "topk": 8, "seqs": [(1, 70), (2, 30)]},
    ],
)
def test_ranks_combine_with_the_rest(fields):
    assert verdict(Reference(), Case(cp_ranks=2, **fields)).status == "passed"


def test_a_backend_that_attends_on_ranks_is_played_on_each():
    class WrongOnTheLast(Reference):
        def forward(self, batch):
            return super().forward(dataclasses.replace(batch, cp_rank=min(batch.cp_rank, 1)))

    case = Case(property="merge_ranks", inputs="randn", cp_ranks=3, merged_ranks=3, seqs=[(5, 5)])
    assert verdict(WrongOnTheLast(), case).failures[0].message.startswith("on rank 2")


@pytest.mark.parametrize(
    ("backend", "fields", "code"),
    [
        (
            in_sparse.RepeatsAreDropped,
            {"topk": 16, "hazards": ["repeated_indices"]},
            "wrong-output",
        ),
        (
            in_sparse.MergeTakesBaseTwoAsNatural,
            {"property": "merge_ranks", "base_2": True},
            "wrong-merge",
        ),
        (in_sparse.EntryTurnsByItsLastToken, {"property": "compress"}, "wrong-entry"),
        (in_sparse.HeadsSummedInBf16, {"property": "indexer_logits"}, "wrong-logits"),
        (in_sparse.SpeculativeRowsSeeEveryKey, {"property": "indexer_topk"}, "wrong-selection"),
    ],
)
def test_each_check_fails_its_planted_fault(backend, fields, code):
    if fields.get("property") in ("indexer_logits", "indexer_topk"):
        fields = fields | {"latent": True, "head_size": 128, "row_format": "fp8_indexer"}
    case = Case(**DENSE | {"gqa_ratio": 8} | fields)
    assert (codes(backend(), case), codes(Reference(), case)) == ([code], [])
