"""One call of a kernel as a safetensors file, and the parts of it that shrinking cuts out."""

import dataclasses
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialised
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvgate.core import vocabulary
from kvgate.core.atomic import write_atomically
from kvgate.core.errors import CannotRun
from kvgate.core.jsonfile import one_line
from kvgate.properties.features import AXES
from kvgate.properties.features.packed_rows import as_plain
from kvgate.properties.inputs import given
from kvgate.properties.inputs.arguments import batch_from
from kvgate.properties.problem import Problem, Sequence
from kvgate.properties.spec import rules
from kvgate.properties.spec.batch import Batch
from kvgate.properties.spec.case import Case
from kvgate.properties.spec.excerpt import Excerpt, Tokens, indices
from kvgate.reference.cache import bits, slots_of
from kvgate.reference.formats import RowFormat

VERSION = 1
MAX_BYTES = 2**30
_TYPES = {x.name: getattr(x.type, "__name__", str(x.type)) for x in dataclasses.fields(Batch)}
_NUMBERED = {"attn_type": vocabulary.ATTN_TYPES, "layout": vocabulary.LAYOUTS}


def as_tensors(batch: Batch, floats: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Every field of a batch. Its plain numbers are tensors of no dimensions, and 0 is off.

    A row format is the bytes of its JSON.
    """
    tensors = {}
    for name, kind in _TYPES.items():
        value = getattr(batch, name)
        if isinstance(value, Tensor):
            tensors[name] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        elif isinstance(value, RowFormat):
            text = msgspec.json.encode(as_plain(value))
            tensors[name] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        elif name in _NUMBERED:
            tensors[name] = torch.tensor(_NUMBERED[name].index(value), dtype=torch.int32)
        elif kind.startswith(("bool", "int", "float")):
            tensors[name] = torch.tensor(
                value or 0, dtype=floats if "float" in kind else torch.int32
            )
    return tensors


def _from_tensor(name: str, tensor: Tensor) -> Any:
    kind = _TYPES.get(name, "Tensor")
    if "Tensor" in kind:
        return tensor
    if name == "row_format":
        return msgspec.json.decode(tensor.view(torch.uint8).numpy().tobytes())
    if tensor.numel() != 1:
        raise ValueError(f"{name} must be one number, not of shape {list(tensor.shape)}")
    number = tensor.item()
    if name in _NUMBERED:
        if number not in range(len(_NUMBERED[name])):
            raise ValueError(
                f"{name} is {number}, which is no index into {', '.join(_NUMBERED[name])}"
            )
        return _NUMBERED[name][int(number)]
    if kind == "bool":
        return bool(number)
    return number or None


def save(path: Path, batch: Batch, seqs: Iterable[int] | None = None) -> Case:
    """Write these sequences of a batch, with only the pages that they use. Returns their case."""
    b, case = batch, given.case_of(batch)
    seqs = list(range(len(case.seqs)) if seqs is None else seqs)
    _refuse_ranks(case)
    if not seqs or not {*seqs} <= {*range(len(case.seqs))}:
        raise ValueError(f"sequences must be some of 0 to {len(case.seqs) - 1}, not {seqs}")
    starts, kept = b.query_start_loc.tolist(), case.but(seqs=[case.seqs[seq] for seq in seqs])
    rows = torch.cat([torch.arange(starts[seq], starts[seq + 1]) for seq in seqs])

    def taken(x: Tensor | None, index: Tensor) -> Tensor | None:
        return None if x is None else bits(x)[index.to(x.device)].view(x.dtype)

    unused = ("key", "value", "slot_mapping", "kv_indptr", "kv_indices", "kv_last_page_lens")
    fields: dict[str, Any] = dict.fromkeys(unused)
    for name in ("query", "output", *(() if case.paged else ("key", "value"))):
        fields[name] = taken(getattr(b, name), rows)
    along = {"tokens": rows, "seqs": torch.tensor(seqs)}
    for name, (first_axis, *_) in AXES.items():
        if first_axis in along:
            fields[name] = taken(getattr(b, name), along[str(first_axis)])
    lengths = torch.tensor(kept.seqs, dtype=torch.int32)
    fields |= {
        "query_start_loc": torch.nn.functional.pad(lengths[:, 0].cumsum(0), (1, 0)).int(),
        "seq_lens": lengths[:, 1],
        "num_actual_tokens": kept.tokens,
        "max_query_len": kept.max_query_len,
        "max_seq_len": kept.max_seq_len,
    }
    if case.paged:
        pages = given.pages_of(b, case)
        for seq in seqs:
            pages[seq][: case.expired_pages(seq) if case.seqs[seq][0] else None] = -1
        table = pad_sequence([pages[seq] for seq in seqs], batch_first=True, padding_value=-1)
        used = table[table >= 0].unique() if (table >= 0).any() else table.new_zeros(1)
        fields["block_table"] = torch.searchsorted(used, table).int()
        for name in (
            "key_cache",
            "value_cache",
            *(("k_scale", "v_scale") if b.k_scale.ndim == 3 else ()),
        ):
            fields[name] = (
                None if b.latent and name == "value_cache" else taken(getattr(b, name), used)
            )
    tensors = as_tensors(dataclasses.replace(b, **fields), torch.float64)
    write_atomically(path, serialised(tensors, {"kvgate_capture": str(VERSION)}))
    return kept


def _refuse_ranks(case: Case) -> None:
    if case.cp_ranks > 1:
        raise ValueError(
            "one rank's step cannot be replayed without the other ranks' keys: use assert_close"
        )


def save_placed(path: Path, batch: Batch, output: Tensor) -> None:
    """Save a batch that kvgate placed, once its step has been written."""
    save(path, batch_from(output, vars(batch)))


def too_large(case: Case) -> str | None:
    """Why a call of these shapes cannot be replayed."""
    if problem := next(rules.too_large(case.but(inputs="captured")), None):
        return f"{problem.removeprefix('seqs: ')}: capture fewer `sequences`"
    return None


class Capture(NamedTuple):
    case: Case  # whose excerpt is the whole file
    problem: Problem
    output: Tensor  # as it was recorded


def load(path: Path) -> Capture:
    """Any fault of the file becomes one line."""
    try:
        status = path.stat()
        if status.st_size > MAX_BYTES:
            raise ValueError("a capture may hold at most 1 GiB: capture fewer `sequences`")
        return _load(path.absolute(), status.st_mtime_ns, status.st_size)
    except OSError as error:
        raise CannotRun(f"{path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise CannotRun(f"{path}: not a whole safetensors file: {one_line(error)}") from None
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise CannotRun(f"{path}: {one_line(error)}") from None


@lru_cache(maxsize=1)
def _load(path: Path, modified: int, size: int) -> Capture:
    with safe_open(path, "pt") as file:
        version = (file.metadata() or {}).get("kvgate_capture", str(VERSION))
        if version != str(VERSION):
            raise ValueError(f"its version is {version!r}, and this kvgate reads version {VERSION}")
        fields = {name: _from_tensor(name, file.get_tensor(name).clone()) for name in file.keys()}  # noqa: SIM118
    batch = batch_from(fields.pop("output", None), fields)
    case = given.case_of(batch)
    _refuse_ranks(case)
    whole = tuple(Tokens(seq, ((0, q),), ((0, n),)) for seq, (q, n) in enumerate(case.seqs))
    heads = tuple(range(case.kv_heads)), tuple(range(case.gqa_ratio))
    excerpt = Excerpt(str(path), (case.head_size, case.value_channels), *heads, whole)
    case = case.but(
        inputs="captured",
        excerpt=excerpt,
        variant=None,
        layout=None,
        cached=case.attn_type == "encoder_decoder",
    )
    if problem := too_large(case):
        raise ValueError(problem)
    hazards = (
        ["shuffled_pages", *(["nan_tail"] if _has_nan_tail(batch, case) else [])]
        if case.paged
        else []
    )
    return Capture(
        case.but(hazards=hazards),
        given.problem_of(batch, case, every_key=True),
        batch.output[: case.tokens],
    )


def _has_nan_tail(batch: Batch, case: Case) -> bool:
    for pages, (queries, keys) in zip(given.pages_of(batch, case), case.seqs, strict=True):
        tail = slots_of(pages, len(pages) * case.page_size, case.page_size)[keys:]
        if queries and not all(
            cache.read(tail).isfinite().all() for cache in given.caches_of(batch)
        ):
            return True
    return False


def excerpt_of(case: Case) -> Problem:
    """The captured numbers that a case names, with the options that it still has."""
    assert case.excerpt is not None
    excerpt, (whole, problem, _) = case.excerpt, load(Path(case.excerpt.file))
    heads = [
        kv_head * whole.gqa_ratio + head for kv_head in excerpt.kv_heads for head in excerpt.group
    ]
    dtype, sequences = getattr(torch, case.dtype), []
    try:
        for tokens in excerpt.sequences:
            own = problem.sequences[tokens.seq].with_heads(heads, list(excerpt.kv_heads))
            if not tokens.queries or not indices(
                tokens.queries
            ):  # an idle sequence's keys are not read
                key, value = (
                    x.new_zeros(len(indices(tokens.keys)), *x.shape[1:])
                    for x in (own.key, own.value)
                )
                own = Sequence.whole(own.query[:0], key, value, own.options)
            else:
                own = own.with_queries(list(indices(tokens.queries))).with_keys(
                    list(indices(tokens.keys))
                )
            # NaN can lie only before a window, which shrinking may take away.
            numbers = {
                n: getattr(own, n).nan_to_num(0, 0, 0).to(dtype) for n in ("query", "key", "value")
            }
            sequences.append(dataclasses.replace(own, **numbers).renumbered())
        scales = {part: x[list(excerpt.kv_heads)] for part, x in problem.cache_scales.items()}
    except IndexError:
        raise CannotRun(f"{excerpt.file} does not hold the tokens that the case names") from None
    if excerpt.head_sizes != (whole.head_size, whole.value_channels):
        raise CannotRun(f"{excerpt.file} does not have the head sizes that the case names")
    return dataclasses.replace(problem, sequences=sequences, cache_scales=scales)
