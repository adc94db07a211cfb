"""The combinations of a case's fields that mean nothing, or that are too large to build."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvgate.core.vocabulary import CENSUS_INPUTS, DENSE_INPUTS
from kvgate.properties.spec.case import MAX_ELEMENTS

from . import script
from .features import FEATURES
from .hazards import HAZARDS, WRITES
from .sweep import MAX_SWEPT

if TYPE_CHECKING:
    from .case import Case

MAX_SCORES = 2**32  # The oracle computes at most this many scores for a step.
LIFE_CYCLE_HAZARDS = (
    *("stale_ids", "nan_foreign", "nan_output"),
    *("fused_qkv", "interleaved_kv", "padded_cache"),
)


def meaningless(case: Case) -> Iterator[str]:
    for rules in (_features, _layer, _property, _copies, _sweep, _life_cycle, _excerpt):
        yield from rules(case)


def too_large(case: Case) -> Iterator[str]:
    for step in [case.but(seqs=each.seqs) for each in script.steps(case)] or [case]:
        yield from _size(step)
    if case.sweep:
        (longest, *_), sweep = case.seqs, case.sweep
        if sweep.sequences(longest) > MAX_SWEPT:
            yield "sweep: its calls would have more than 2^18 sequences"
        if not case.causal and case.heads * sweep.non_causal_scores(longest) > MAX_SCORES:
            yield "sweep: the oracle would need more than 2^32 scores"
        covering = case.but(sweep=None, property="visibility", seqs=[sweep.covering(longest)])
        yield from _size(covering)
        yield from _size(case.but(sweep=None, property="serving_sizes", copies=sweep.batch))
    slots = script.pool_size(case) * case.page_size
    if slots * case.kv_heads * max(case.head_size, case.value_channels) > MAX_ELEMENTS:
        yield "page_size: the pages would exceed 2^27 elements"


def _features(case: Case) -> Iterator[str]:
    used = {feature.name: feature for feature in case.used_features}
    for feature in FEATURES.values():
        yield from feature.problems(case)
    for feature in used.values():
        field = feature.fields[0]
        if case.attn_type not in feature.attn_types:
            yield f"{field} does not apply to {case.attn_type}"
        for other in (name for name in feature.needs if name not in used):
            yield f"{field} needs {other}"
        for other in (name for name in feature.excludes if name in used):
            theirs = used[other].fields[0]
            yield f"{field} cannot be combined with {theirs}={getattr(case, theirs)}"


def _layer(case: Case) -> Iterator[str]:
    if not case.paged and any(keys != queries for queries, keys in case.seqs):
        yield "seqs: an encoder sequence has as many keys as queries"
    if case.cached and case.attn_type != "encoder_decoder":
        yield "cached applies only to encoder_decoder"
    if not case.paged and case.layout:
        yield f"layout does not apply: {case.attn_type} has no cache"


def _property(case: Case) -> Iterator[str]:
    if case.property != "write" and case.inputs == "rounding_edges":
        yield "property must be write for rounding_edges"
    if case.property not in WRITES and "skipped_slots" in case.hazards:
        yield "property must be write or rope_write for skipped_slots"
    if case.property != "rope_write" and (case.rotary_size or case.rope_style != "neox"):
        yield "property must be rope_write for rope_style and rotary_size"
    if case.latent and case.stale_input == "value":
        yield "stale_input: a latent cache has no values of its own"
    far = [name for name in case.hazards if HAZARDS[name].kind == "addresses"]
    if len(far) > 1:
        yield f"hazards: {' and '.join(far)} exclude each other"
    if far and not HAZARDS[far[0]].applies(case):
        yield f"hazards: {far[0]} does not fit these shapes"


def _copies(case: Case) -> Iterator[str]:
    if case.copies > 1:
        if not case.against_the_oracle or case.attn_type != "decoder":
            yield "copies need a decoder, and a property that compares one step with the oracle"
        if case.tree or case.prefix_ranges or case.fp8_output or case.excerpt:
            yield "copies do not apply with tree, prefix_ranges, fp8_output or an excerpt"


def _sweep(case: Case) -> Iterator[str]:
    if not case.sweep:
        return
    if len(case.seqs) != 1 or case.padding or case.copies > 1:
        yield "a sweep needs one sequence, and no padding or copies"
    if not 1 <= case.tokens <= case.keys:
        yield "a sweep needs a query, and at least as many keys as queries"
    if not case.against_the_oracle or case.inputs != "census":
        yield "a sweep needs census inputs, and a property that compares one step with the oracle"
    if not case.masks_by_position or case.topk or case.cp_ranks > 1:
        yield "a sweep needs a mask that follows from positions alone, on one rank"
    if case.attn_type == "encoder_decoder" and not case.cached:
        yield "a sweep needs the keys of cross-attention to be cached"
    if case.fp8_output:
        yield "a sweep does not apply with fp8_output"


def _life_cycle(case: Case) -> Iterator[str]:
    if bool(case.script) != (case.property == "life_cycle"):
        yield "script and the property life_cycle need each other"
    if not case.script:
        return
    if not case.paged or case.cached or case.padding:
        yield "a script needs a cache, and sets cached and padding itself"
    if not case.masks_by_position or case.shares_cache:
        yield "tree, prefix_ranges, mask_pattern and shares_cache do not apply to a script"
    if case.inputs not in (*CENSUS_INPUTS, *DENSE_INPUTS):
        yield f"inputs: a script cannot use {case.inputs}"
    for name in sorted({*case.hazards} - {*LIFE_CYCLE_HAZARDS}):
        yield f"hazards: {name} does not apply to a script"
    if problem := script.problem(case.script):
        yield f"script: {problem}"
    elif not script.steps(case):
        yield "script: no step attends"


def _excerpt(case: Case) -> Iterator[str]:
    if (case.inputs == "captured") != (case.excerpt is not None):
        yield "excerpt and the inputs captured need each other"
    if case.excerpt and case.property != "accuracy":
        yield "property must be accuracy for an excerpt"
    for name, value in case.excerpt.shapes().items() if case.excerpt else ():
        if getattr(case, name) != value:
            yield f"{name} does not match the excerpt"


def _size(case: Case) -> Iterator[str]:
    rows = case.copies * case.tokens + case.padding
    queries = rows * case.heads * max(case.head_size, case.value_channels)
    table = case.copies * len(case.seqs) * case.max_seq_len // case.page_size
    tree = rows * case.max_query_len if case.tree else 0
    if case.mask_pattern and rows * case.max_seq_len > MAX_ELEMENTS:
        yield "seqs: the custom mask would exceed 2^27 elements"
    lists = rows * (case.topk or 0) * case.kv_heads
    if lists > MAX_ELEMENTS:
        yield "seqs: the lists of keys would exceed 2^27 elements"
    if max(queries, table, tree, case.elements) > MAX_ELEMENTS:
        yield "seqs: the queries, the pages or the block table would exceed 2^27 elements"
    may_be_large = case.inputs == "captured" or case.property == "serving_sizes"
    if case.scores > MAX_SCORES and not may_be_large:
        yield "seqs: the oracle would need more than 2^32 scores"
