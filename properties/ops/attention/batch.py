"""What a backend is given for one step."""

from dataclasses import dataclass
from typing import Any

from .features import FEATURES, BatchFields
from .unchecked import UncheckedCase


@dataclass(kw_only=True, eq=False)
class Batch(BatchFields):
    """Tensors may be strided views with a dense last dimension. Unowned slots hold anything.

    docs/backend.md lists the fields. Those of a feature keep their defaults unless it is declared.
    """


def feature_fields(batch: Batch) -> dict[str, Any]:
    """The fields of a case that say which features a batch uses. No tensor's content is read."""
    found = (feature.case_fields(batch) for feature in FEATURES.values())
    return {name: value for fields in found for name, value in fields.items()}


def batch_features(batch: Batch) -> frozenset[str]:
    return UncheckedCase(attn_type=batch.attn_type, **feature_fields(batch)).features


def oracle_options(batch: Batch) -> dict[str, Any]:
    """The fields of the oracle's `Options` for a whole batch."""
    named = (each for feature in FEATURES.values() for each in feature.options.items())
    options = {option: x for option, field in named if (x := getattr(batch, field)) is not None}
    return {"scale": batch.scale, "causal": batch.causal, **options}
