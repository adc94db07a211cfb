"""The tensors of a call: built from a case, or given by a user and then validated."""

import torch
from torch import Tensor

from kvgate.core import vocabulary
from kvgate.core.rng import Stream

from .backend import Batch
from .case import DECODE, PAD_SLOT_IDS, PREFILL, SPARE_SLOTS, Case

# With wide_range, channels are scaled by these powers of two in turn. Some sums then overflow exp,
# and some inputs of the other dtypes do not survive a trip through fp16.
_FP16_EXPONENTS = (6, 0, -12, 3)
_OTHER_EXPONENTS = (6, 0, -24, 20)


def build(case: Case) -> Batch:
    dtype, pad_slot_id = getattr(torch, case.dtype), PAD_SLOT_IDS[case.pad_slot]
    weight_dtype = torch.float32 if case.fp32_weights else dtype
    new, total = torch.tensor(case.seqs).T
    slots = torch.full((len(case.seqs),), pad_slot_id, dtype=torch.int32)
    slots[total > 0] = _live_slots(case)
    batch = Batch(
        x=_new_inputs(case).to(dtype),
        weight=_normal(case, "weight", case.dim, case.width).to(weight_dtype),
        bias=_normal(case, "bias", case.dim).to(weight_dtype) if case.bias else None,
        silu=case.silu,
        conv_state=_pool(case, slots.tolist()).to(dtype),
        state_indices=slots,
        pad_slot_id=pad_slot_id,
    )
    if case.state_layout == "ds":
        batch.conv_state = batch.conv_state.clone(memory_format=torch.contiguous_format)
    if "strided_indices" in case.hazards:
        batch.state_indices = slots[:, None].repeat(1, 3)[:, 0]
    if case.property == PREFILL:
        batch.query_start_loc = torch.cat([new.new_zeros(1), new.cumsum(0)]).int()
        batch.has_initial_state = total > new
    return batch


def _normal(case: Case, name: str, *shape: int) -> Tensor:
    return torch.from_numpy(Stream(case.seed, name).normal(*shape))


def _scales(case: Case) -> Tensor:
    """Return the size of each channel's inputs."""
    if case.inputs == "randn":
        return torch.ones(case.dim)
    exponents = torch.tensor(_FP16_EXPONENTS if case.dtype == "float16" else _OTHER_EXPONENTS)
    return 2.0 ** exponents[torch.arange(case.dim) % len(exponents)]


def _new_inputs(case: Case) -> Tensor:
    """Return x. Its padding never equals an unused slot, or a write of it there would not show."""
    x = _normal(case, "x", case.tokens + case.padding, case.dim) * _scales(case)
    if case.has_nan:
        is_padding = [total == 0 for new, total in case.seqs for _ in range(new)]
        x[torch.tensor(is_padding + [True] * case.padding)] = torch.inf
    return x


def _slot_count(case: Case) -> int:
    return sum(total > 0 for _, total in case.seqs) + SPARE_SLOTS


def _live_slots(case: Case) -> Tensor:
    """Return the slot of each sequence that is not padding.

    Without a hazard the first and the last slot are spare, since padding tends to be written there.
    """
    last = _slot_count(case) - 1
    slots = torch.arange(1, last, dtype=torch.int32)
    if "shuffled_slots" in case.hazards:
        slots = slots[Stream(case.seed, "slots").permutation(len(slots))]
    slots = slots[:-1]
    if "live_slot_zero" in case.hazards:
        slots[-1:] = 0
    if "far_rows" in case.hazards:
        slots[:1] = last
    return slots


def _pool(case: Case, slots: list[int]) -> Tensor:
    """Return the states, with each slot's channels adjacent in memory."""
    columns = case.width - 1
    states = _normal(case, "states", _slot_count(case), columns, case.dim) * _scales(case)
    pool = torch.full_like(states, torch.nan) if case.has_nan else states.clone()
    for seq, slot in enumerate(slots):
        context, is_live = case.context(seq), case.seqs[seq][1] > 0
        # A decode has no flag for a new sequence, so an engine must have cleared that slot.
        if is_live and (context or case.property == DECODE):
            pool[slot] = states[slot]
            pool[slot, : max(0, columns - context)] = 0
    return pool.transpose(1, 2)


def layout_of(b: Batch) -> str:
    return "sd" if b.conv_state.stride(1) < b.conv_state.stride(2) else "ds"


def validate(b: Batch, property: str) -> None:
    """Raise a ValueError if a user's batch has no right answer. Its shapes already fit `axes`."""
    columns, width = b.conv_state.shape[2], b.weight.shape[1]
    if width < 2 or columns != width - 1:
        raise ValueError(
            f"conv_state must hold width - 1 inputs, but holds {columns} for a width of {width}: "
            "the wider states of speculative decoding are not supported"
        )
    if vocabulary.spelled(b.x.dtype) not in vocabulary.DTYPES or b.conv_state.dtype != b.x.dtype:
        raise ValueError(f"x and conv_state must share one of {', '.join(vocabulary.DTYPES)}")
    bias_dtype = b.weight.dtype if b.bias is None else b.bias.dtype
    if not {b.weight.dtype, bias_dtype} <= {b.x.dtype, torch.float32}:
        raise ValueError("weight and bias must be float32, or have the dtype of x")
    if b.pad_slot_id not in PAD_SLOT_IDS.values():
        raise ValueError(f"pad_slot_id must be -1 or 0, not {b.pad_slot_id}")
    live = _integers("state_indices", b.state_indices)
    live = [slot for slot in live if slot != b.pad_slot_id]
    if len(set(live)) < len(live) or not all(0 <= slot < len(b.conv_state) for slot in live):
        raise ValueError("state_indices must be distinct slots of conv_state, or pad_slot_id")
    if property == PREFILL:
        _validate_prefill(b)
    elif b.query_start_loc is not None or b.has_initial_state is not None:
        raise ValueError("a decode takes neither query_start_loc nor has_initial_state")
    elif len(b.x) != len(b.state_indices):
        raise ValueError(
            "a decode has one row of x for each of state_indices, "
            "as speculative steps are not supported"
        )


def _validate_prefill(b: Batch) -> None:
    if b.query_start_loc is None or b.has_initial_state is None:
        raise ValueError("a prefill needs query_start_loc and has_initial_state")
    if b.has_initial_state.dtype != torch.bool:
        raise ValueError(f"has_initial_state must be bool, not {b.has_initial_state.dtype}")
    starts = _integers("query_start_loc", b.query_start_loc)
    if len(starts) != len(b.state_indices) + 1:
        raise ValueError("query_start_loc must have one more entry than state_indices")
    if starts[0] != 0 or starts != sorted(starts) or starts[-1] > len(b.x):
        raise ValueError(f"query_start_loc must rise from 0 to at most {len(b.x)}, the rows of x")


def _integers(name: str, x: Tensor) -> list[int]:
    if x.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64, not {x.dtype}")
    return x.tolist()
