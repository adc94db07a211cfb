"""The combinations of a case's fields that mean nothing, or that are too large to build."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvgate.core.vocabulary import CENSUS_INPUTS, DENSE_INPUTS, WRITES
from kvgate.properties.spec import script
from kvgate.properties.spec.hazards import HAZARDS

if TYPE_CHECKING:
    from kvgate.properties.spec.case import Case

MAX_SEQS = 4096
MAX_HISTORY = 2000
MAX_ELEMENTS = 2**27  # in the queries, or in the pages that hold the keys
MAX_SCORES = 2**32  # that the oracle computes
LIFE_CYCLE_HAZARDS = (
    "stale_ids",
    "nan_foreign",
    "nan_output",
    "fused_qkv",
    "interleaved_kv",
    "padded_cache",
)


def meaningless(case: Case) -> Iterator[str]:
    if not 1 <= len(case.seqs) <= MAX_SEQS or case.tokens == 0:
        yield f"seqs must list 1 to {MAX_SEQS} sequences, with at least one query among them"
    if len(case.history) > MAX_HISTORY or any(earlier.history for earlier in case.history):
        yield f"history holds at most {MAX_HISTORY:,} cases, which have no history of their own"
    for rules in (_layer, _quantisation, _masks, _property, _life_cycle):
        yield from rules(case)


def too_large(case: Case) -> Iterator[str]:
    for step in case.steps() or [case]:
        yield from _size(step)
    slots = script.pool_size(case) * case.page_size
    if slots * case.kv_heads * max(case.head_size, case.value_channels) > MAX_ELEMENTS:
        yield "page_size: the pages would exceed 2^27 elements"


def _layer(case: Case) -> Iterator[str]:
    decoder = case.attn_type == "decoder"
    if decoder and any(0 < keys < queries for queries, keys in case.seqs):
        yield "seqs: a decoder sequence has at least as many keys as queries, or none"
    if not case.paged and any(keys != queries for queries, keys in case.seqs):
        yield "seqs: an encoder sequence has as many keys as queries"
    if case.cached and case.attn_type != "encoder_decoder":
        yield "cached applies only to encoder_decoder"
    if not case.paged and (case.csr or case.layout):
        yield f"csr and layout do not apply: {case.attn_type} has no cache"
    if case.shares_cache and not decoder:
        yield "shares_cache applies only to a decoder"
    if case.value_size == case.head_size:
        yield "value_size must differ from head_size, or be left out"
    if case.latent and not (decoder and case.kv_heads == 1):
        yield "latent needs a decoder with kv_heads 1"
    if case.latent and case.value_channels >= case.head_size:
        yield "latent needs a value_size below head_size"


def _quantisation(case: Case) -> Iterator[str]:
    if case.quantized and not case.paged:
        yield f"kv_dtype must be auto: {case.attn_type} has no cache"
    if not case.quantized and (case.k_scale, case.v_scale, case.scaling) != (1, 1, "tensor"):
        yield "k_scale, v_scale and scaling apply only to a quantised kv_dtype"
    if case.scaling == "token_head" and (case.k_scale, case.v_scale) != (1, 1):
        yield "k_scale and v_scale do not apply with scaling token_head: the write chooses them"
    if case.latent and (case.v_scale != 1 or case.scaling != "tensor"):
        yield "v_scale and scaling do not apply: a latent cache has the one k_scale"
    if case.fp8_query and (case.kv_dtype != "float8_e4m3fn" or case.dtype == "float32"):
        yield "fp8_query needs kv_dtype float8_e4m3fn and a 16-bit dtype"


def _masks(case: Case) -> Iterator[str]:
    if case.causal and case.attn_type != "decoder":
        yield f"causal must be false for {case.attn_type}"
    if case.attn_type == "encoder_decoder" and (case.window is not None or case.alibi):
        yield "window and alibi do not apply to encoder_decoder"
    special = [case.tree, case.chunk is not None, case.prefix_ranges]
    if sum(special) > case.causal:
        yield "tree, chunk and prefix_ranges exclude each other, and need causal"
    if case.tree and (case.window is not None or case.alibi):
        yield "window and alibi do not apply with tree"
    if case.chunk is not None and case.window is not None:
        yield "window and chunk exclude each other"


def _property(case: Case) -> Iterator[str]:
    if case.property != "write" and case.inputs == "rounding_edges":
        yield "property must be write for rounding_edges"
    if case.property not in WRITES and "skipped_slots" in case.hazards:
        yield "property must be write or rope_write for skipped_slots"
    if case.property in (*WRITES, "page_copy") and (case.cached or not case.paged):
        yield f"property is {case.property}, but this step has nothing to write"
    rotary = case.rotary_size or case.head_size
    if case.property != "rope_write" and (case.rotary_size or case.rope_style != "neox"):
        yield "property must be rope_write for rope_style and rotary_size"
    if case.property == "rope_write":
        if rotary % 2 or rotary > case.head_size:
            yield "rotary_size must be even, and at most head_size"
        if case.attn_type != "decoder" or case.latent or case.fp8_query or case.shares_cache:
            yield "rope_write needs a decoder without latent, fp8_query or shares_cache"
    far = [name for name in case.hazards if HAZARDS[name].kind == "addresses"]
    if len(far) > 1:
        yield f"hazards: {' and '.join(far)} exclude each other"
    if far and not HAZARDS[far[0]].applies(case):
        yield f"hazards: {far[0]} does not fit these shapes"


def _life_cycle(case: Case) -> Iterator[str]:
    if bool(case.script) != (case.property == "life_cycle"):
        yield "script and the property life_cycle need each other"
    if not case.script:
        return
    if not case.paged or case.cached or case.padding:
        yield "a script needs a cache, and sets cached and padding itself"
    if case.tree or case.prefix_ranges or case.shares_cache:
        yield "tree, prefix_ranges and shares_cache do not apply to a script"
    if case.inputs not in (*CENSUS_INPUTS, *DENSE_INPUTS):
        yield f"inputs: a script cannot use {case.inputs}"
    for name in sorted({*case.hazards} - {*LIFE_CYCLE_HAZARDS}):
        yield f"hazards: {name} does not apply to a script"
    if problem := script.problem(case.script):
        yield f"script: {problem}"
    elif not case.steps():
        yield "script: no step attends"


def _size(case: Case) -> Iterator[str]:
    rows = case.tokens + case.padding
    queries = rows * case.heads * max(case.head_size, case.value_channels)
    table = len(case.seqs) * case.max_seq_len // case.page_size
    tree = rows * case.max_query_len * case.tree
    if max(queries, table, tree, case.pool_elements) > MAX_ELEMENTS:
        yield "seqs: the queries, the pages or the block table would exceed 2^27 elements"
    if case.heads * sum(queries * keys for queries, keys in case.seqs) > MAX_SCORES:
        yield "seqs: the oracle would need more than 2^32 scores"
