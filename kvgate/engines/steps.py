"""Helpers for calling another project's backend, and for trying a small step while it loads."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvgate.core import vocabulary
from kvgate.core.errors import CannotRun
from kvgate.properties.ops.attention.batch import Batch, feature_fields
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.inputs.build import build
from kvgate.properties.ops.attention.memory.placed import PlacedBatch


def trial_batch(case: Case, capabilities: Capabilities, device: str) -> Batch:
    placed = PlacedBatch(capabilities.as_placed(case), build(case), "nhd", device)
    for buffer in placed.buffers:
        buffer.push()
    return placed.batch


def error_of(forward: Callable[[Batch], object], batch: Batch) -> Exception | None:
    """Return what a step raises. If that is not a refusal, the gate will meet it and report it."""
    try:
        forward(batch)
    except CannotRun:
        raise
    except Exception as error:
        return error
    return None


def layer_of(batch: Batch) -> Case:
    """Return the settings of the layer that a batch is for, as a case without sequences."""
    kv_heads = batch.key_cache.shape[2] if batch.key is None else batch.key.shape[1]
    fields = {
        "attn_type": batch.attn_type,
        "dtype": vocabulary.spelled(batch.query.dtype),
        "kv_heads": kv_heads,
        "gqa_ratio": batch.query.shape[1] // kv_heads,
        "head_size": batch.query.shape[2],
        "page_size": batch.page_size,
    }
    return Case.of_checked(fields | feature_fields(batch))


def one_projection(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Return Q, K and V as most models have them: flattened, and as slices of one tensor."""
    flat = [x.flatten(1) for x in tensors]
    return tuple(torch.cat(flat, dim=1).split([x.shape[1] for x in flat], dim=1))
