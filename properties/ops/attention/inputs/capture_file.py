"""A capture of attention: one call of a kernel as a safetensors file."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvgate.properties import captures
from kvgate.properties.arrays import as_tensor
from kvgate.properties.tensor_files import as_tensors, from_tensor
from kvgate.reference.cache import bits

from .. import rules
from ..batch import Batch
from ..case import Case
from ..features import AXES
from . import given
from .arguments import Call, batch_from, checked_lse

# Version 1 gave every capture these settings of other operations, each as a 0.
_OLD_FIELDS = ("index_topk", "compress_ratio", "compress_overlap", "norm_eps")


def save(
    path: Path,
    call: Call,
    seqs: Iterable[int] | None = None,
    recorded: bool = True,
    label: str = "",
) -> Case:
    """Write these sequences of a call, with only the pages that they use, and return their case.

    `recorded` is false if no kernel has run, so that the output gives only its shape and dtype.
    `label` says where the call was made.
    """
    b, case = call.batch, given.case_of(call.batch)
    seqs = list(range(len(case.seqs)) if seqs is None else seqs)
    if not seqs or not {*seqs} <= {*range(len(case.seqs))}:
        raise ValueError(f"sequences must be some of 0 to {len(case.seqs) - 1}, not {seqs}")
    starts, kept = b.query_start_loc.tolist(), case.but(seqs=[case.seqs[seq] for seq in seqs])
    rows = torch.cat([torch.arange(starts[seq], starts[seq + 1]) for seq in seqs])

    fields: dict[str, Any] = dict.fromkeys(("kv_indptr", "kv_indices", "kv_last_page_lens"))
    for name in ("query", "output", *(() if case.paged else ("key", "value"))):
        fields[name] = _rows(getattr(b, name), rows)
    along = {"tokens": rows, "seqs": torch.tensor(seqs)}
    for name, (first_axis, *_) in AXES.items():
        if first_axis in along:
            fields[name] = _rows(getattr(b, name), along[str(first_axis)])
    queries = b.query_start_loc.diff()[seqs]
    fields |= {
        "query_start_loc": torch.nn.functional.pad(queries.cumsum(0), (1, 0)).int(),
        "seq_lens": b.seq_lens[seqs].int(),
        "num_actual_tokens": kept.tokens,
        "max_query_len": kept.max_query_len,
        "max_seq_len": kept.max_seq_len,
    }
    fields |= _pages_in_use(b, case, seqs, rows) if case.paged else {"slot_mapping": None}
    tensors = as_tensors(dataclasses.replace(b, **fields), torch.float64)
    if call.lse is not None:
        tensors["lse"] = call.lse.cpu()[rows]
    metadata = {"kvgate_precision": msgspec.json.encode(call.precision).decode()}
    metadata |= {"kvgate_label": label} if label else {}
    captures.write(path, tensors, metadata if recorded else {"kvgate_output": "none"})
    return kept


def _pages_in_use(b: Batch, case: Case, seqs: list[int], rows: Tensor) -> dict[str, Any]:
    """Return the caches, the table and the write of these sequences, with the pages renumbered."""
    pages, size = given.pages_of(b, case), b.page_size
    for seq in seqs:
        pages[seq][: case.expired_pages(seq) if case.seqs[seq][0] else None] = -1
    table = pad_sequence([pages[seq] for seq in seqs], batch_first=True, padding_value=-1)
    slots = torch.zeros(0, dtype=torch.int64)
    if b.key is not None:  # Cross-attention writes a row for each key, not for each query.
        rows = rows if case.attn_type == "decoder" else torch.arange(len(b.slot_mapping))
        slots = b.slot_mapping[rows]
    used = torch.cat([table[table >= 0], slots[slots >= 0] // size]).unique()
    used = used if len(used) else table.new_zeros(1)

    fields: dict[str, Any] = {"block_table": torch.searchsorted(used, table).int()}
    if b.key is not None:
        renumbered = torch.searchsorted(used, slots // size) * size + slots % size
        fields["slot_mapping"] = renumbered.where(slots >= 0, -1)
        fields |= {name: _rows(getattr(b, name), rows) for name in ("key", "value")}
    scales = ("k_scale", "v_scale") if b.k_scale.ndim == 3 else ()
    fields |= {name: _rows(getattr(b, name), used) for name in ("key_cache", *scales)}
    fields["value_cache"] = None if b.latent else _rows(b.value_cache, used)
    return fields


def _rows(x: Tensor | None, index: Tensor) -> Tensor | None:
    return None if x is None else bits(x)[index.to(x.device)].view(x.dtype)


def save_as_given(path: Path, arguments: dict[str, Any], reason: Exception) -> None:
    """Write arguments that do not fit together, so that a person can look at them.

    Of the caches, only the pages that the table names are kept, and `page_ids` lists them.
    """
    values = {name: as_tensor(x) for name, x in arguments.items()}
    caches = {
        x: values[x] for x in ("key_cache", "value_cache") if isinstance(values.get(x), Tensor)
    }
    if pool := min((cache.shape[:1].numel() for cache in caches.values()), default=0):
        named = _integers_in([values.get("block_table"), values.get("kv_indices")])
        pages = values["page_ids"] = named[(named >= 0) & (named < pool)].unique()
        values |= {name: _rows(torch.atleast_1d(x.detach()), pages) for name, x in caches.items()}
    captures.save_as_given(path, values, reason)


def _integers_in(value: Any) -> Tensor:
    """Return every number in a tensor or in nested lists, even ragged lists."""
    if isinstance(value, list | tuple) and value:
        return torch.cat([_integers_in(each) for each in value])
    is_numbers = isinstance(value, Tensor | int)
    return torch.as_tensor(value if is_numbers else []).flatten().to("cpu", torch.int64)


def read(path: Path) -> tuple[Call, bool]:
    """Return the call in a file, and whether a kernel made its output."""
    with captures.opened(path) as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        used = {name: x for name, x in tensors.items() if name not in _OLD_FIELDS or x.any()}
        fields = {name: from_tensor(Batch, name, x) for name, x in used.items()}
        output, lse = fields.pop("output", None), fields.pop("lse", None)
        batch = batch_from(output, {name: x for name, x in fields.items() if not _is_off(x)})
        call = Call(batch, checked_lse(lse, batch), captures.precision_in(file))
    return call, metadata.get("kvgate_output") != "none"


def _is_off(value: object) -> bool:
    """Return whether a setting is 0, which in a file means that it has its default."""
    return type(value) in (int, float) and not value


def too_large(case: Case) -> str | None:
    """Return why a call of these shapes is too large to replay, if it is."""
    if problem := next(rules.too_large(case.but(inputs="captured")), None):
        return f"{problem.removeprefix('seqs: ')}: capture fewer `sequences`"
    return None


def why_not_replayable(case: Case) -> str | None:
    if case.cp_ranks > 1:
        return "one rank's step cannot be replayed without the other ranks' keys"
    return too_large(case)
