"""The combinations of a case's fields that mean nothing, or that are too large to build."""

from collections.abc import Iterator

from kvgate.core.vocabulary import AGAINST_THE_ORACLE, CENSUS_INPUTS, DENSE_INPUTS, INDEXER, WRITES

from . import script
from .hazards import HAZARDS
from .unchecked import UncheckedCase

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
# Fields that belong to one property.
OPERATION_FIELDS = {
    "merged_ranks": "merge_ranks",
    "base_2": "merge_ranks",
    "index_topk": "indexer_topk",
    "compress_ratio": "compress",
    "compress_overlap": "compress",
}


def meaningless(case: UncheckedCase) -> Iterator[str]:
    if not 1 <= len(case.seqs) <= MAX_SEQS or case.tokens == 0:
        yield f"seqs must list 1 to {MAX_SEQS} sequences, with at least one query among them"
    yield from case.feature_problems()
    for rules in (_layer, _property, _operation, _copies, _life_cycle, _excerpt):
        yield from rules(case)


def too_large(case: UncheckedCase) -> Iterator[str]:
    for step in [case.but(seqs=each.seqs) for each in script.steps(case)] or [case]:
        yield from _size(step)
    slots = script.pool_size(case) * case.page_size
    if slots * case.kv_heads * max(case.head_size, case.value_channels) > MAX_ELEMENTS:
        yield "page_size: the pages would exceed 2^27 elements"


def _layer(case: UncheckedCase) -> Iterator[str]:
    decoder = case.attn_type == "decoder"
    if decoder and any(0 < keys < queries for queries, keys in case.seqs):
        yield "seqs: a decoder sequence has at least as many keys as queries, or none"
    if not case.paged and any(keys != queries for queries, keys in case.seqs):
        yield "seqs: an encoder sequence has as many keys as queries"
    if case.cached and case.attn_type != "encoder_decoder":
        yield "cached applies only to encoder_decoder"
    if not case.paged and case.layout:
        yield f"layout does not apply: {case.attn_type} has no cache"


def _property(case: UncheckedCase) -> Iterator[str]:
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
        if case.row_format:
            yield "rope_write does not apply to packed rows"
    far = [name for name in case.hazards if HAZARDS[name].kind == "addresses"]
    if len(far) > 1:
        yield f"hazards: {' and '.join(far)} exclude each other"
    if far and not HAZARDS[far[0]].applies(case):
        yield f"hazards: {far[0]} does not fit these shapes"


def can_index(layer: UncheckedCase) -> bool:
    return _one_plain_head(layer) and layer.features <= {"mla", "packed_rows", "csr_table"}


def can_compress(layer: UncheckedCase) -> bool:
    plain = layer.features <= {"csr_table"} and not layer.quantized
    return _one_plain_head(layer) and plain and layer.head_size % 8 == 0


def _one_plain_head(layer: UncheckedCase) -> bool:
    return layer.attn_type == "decoder" and layer.kv_heads == 1


def _operation(case: UncheckedCase) -> Iterator[str]:
    for field, owner in OPERATION_FIELDS.items():
        if case.property != owner and getattr(case, field) != getattr(UncheckedCase, field):
            yield f"property must be {owner} for {field}"
    if case.property in INDEXER and not can_index(case):
        yield f"{case.property} needs a causal decoder with one KV head, and no mask or score term"
    if case.property == "compress":
        ratio = case.compress_ratio
        if not can_compress(case):
            yield "compress needs a plain decoder with one KV head, of a size that 8 divides"
        if not any(n // ratio > case.context(seq) // ratio for seq, (_, n) in enumerate(case.seqs)):
            yield "seqs: no token of this step ends a group of compress_ratio tokens"
    if case.property == "merge_ranks" and case.cp_ranks not in (1, case.merged_ranks):
        yield "merged_ranks must equal cp_ranks"


def _copies(case: UncheckedCase) -> Iterator[str]:
    if case.copies > 1:
        if case.property not in AGAINST_THE_ORACLE or case.attn_type != "decoder":
            yield "copies need a decoder, and a property that compares one step with the oracle"
        if case.tree or case.prefix_ranges or case.fp8_output or case.excerpt:
            yield "copies do not apply with tree, prefix_ranges, fp8_output or an excerpt"


def _life_cycle(case: UncheckedCase) -> Iterator[str]:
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
    elif not script.steps(case):
        yield "script: no step attends"


def _excerpt(case: UncheckedCase) -> Iterator[str]:
    if (case.inputs == "captured") != (case.excerpt is not None):
        yield "excerpt and the inputs captured need each other"
    if case.excerpt and case.property != "accuracy":
        yield "property must be accuracy for an excerpt"
    for name, value in case.excerpt.shapes().items() if case.excerpt else ():
        if getattr(case, name) != value:
            yield f"{name} does not match the excerpt"


def _size(case: UncheckedCase) -> Iterator[str]:
    rows = case.copies * case.tokens + case.padding
    queries = rows * case.heads * max(case.head_size, case.value_channels)
    table = case.copies * len(case.seqs) * case.max_seq_len // case.page_size
    tree = rows * case.max_query_len if case.tree else 0
    lists = rows * (case.topk or 0) * case.kv_heads
    logits = rows * case.max_seq_len if case.property in INDEXER else 0
    if max(lists, logits) > MAX_ELEMENTS:
        yield "seqs: the lists of keys, or the indexer's logits, would exceed 2^27 elements"
    if max(queries, table, tree, case.pool_elements) > MAX_ELEMENTS:
        yield "seqs: the queries, the pages or the block table would exceed 2^27 elements"
    may_be_large = case.inputs == "captured" or case.property == "serving_sizes"
    if case.scores > MAX_SCORES and not may_be_large:
        yield "seqs: the oracle would need more than 2^32 scores"
