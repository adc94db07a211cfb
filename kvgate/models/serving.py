"""Limit a case to the steps that a model of the table can really give to its attention."""

from kvgate.models.table import ModelLayer
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.features import FEATURES

_UNDESCRIBED = ("rope_write", "compress", "indexer_logits", "indexer_topk")
_SEEDS = 200  # how many seeds are tried, to find prefix ranges that fit in an image


def is_described(case: object) -> bool:
    """Return whether the table of models says which of them have the operation of this case."""
    return isinstance(case, Case) and case.property not in _UNDESCRIBED


def as_served(case: Case, model: ModelLayer) -> Case:
    """Return a case of the model's layer with the dtype and the lengths that the model forces."""
    if case.dtype == "float16" and not model.float16:
        case = case.but(dtype="bfloat16")
    if model.fixed_length and not case.script:
        seqs = [(queries, model.context if keys else 0) for queries, keys in case.seqs]
        case = case.but(seqs=seqs if case.paged else [(keys, keys) for _, keys in seqs])
    return case


def fits_context(case: Case, model: ModelLayer) -> bool:
    return all(step.max_seq_len <= model.context for step in case.steps() or [case])


def produced(case: Case, model: ModelLayer) -> Case | None:
    """Return a case like this one that the model can produce, or None if none is found.

    Prefix ranges follow from the seed, so another seed is taken if one is longer than an image.
    """
    if model.fixed_length and case.script:  # a script has lengths of its own
        return None
    if not case.prefix_ranges:
        return case
    reseeded = (case.but(seed=seed) for seed in (case.seed, *range(_SEEDS)))
    return next((each for each in reseeded if _longest_range(each) <= model.image_tokens), None)


def lacks_a_long_image(case: Case, model: ModelLayer) -> bool:
    """Return whether the model's images can outgrow the window, and the case's ranges do not."""
    if not (case.prefix_ranges and case.window):
        return False
    return _longest_range(case) <= case.window < model.image_tokens


def _longest_range(case: Case) -> int:
    """Return the most tokens in one of a case's prefix ranges."""
    options = (FEATURES["prefix_ranges"].option_values(case, seq) for seq in range(len(case.seqs)))
    return max(int(end - start) for each in options for start, end in each["ranges"])
