"""Write the gate's single-step cases as files, for a port that cannot be called from here."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from safetensors.torch import save
from torch import Tensor

from kvgate.core import casefile, declaration, vocabulary
from kvgate.core.atomic import write_atomically
from kvgate.core.backend import reference_write
from kvgate.core.capabilities import Capabilities
from kvgate.core.case import Case
from kvgate.core.errors import CannotRun
from kvgate.core.hazards import HAZARDS
from kvgate.ports.manifest import Entry, Manifest
from kvgate.properties import inputs
from kvgate.properties.evaluate import confirmations
from kvgate.properties.fixture import Fixture
from kvgate.properties.suite import PROFILES, suite
from kvgate.runner.describe import to_cover
from kvgate.runner.result import coverage_of, uncovered
from kvgate.runner.traits import PLAIN

_EDGE_WORTH = 16  # drawn cases, when there is not room for all
_UNFILEABLE = "files hold dense tensors and single steps: no strides, huge pools or relations"


def export(
    capabilities: Capabilities,
    unsupported: Callable[[Case], str | None],
    writes: bool,
    folder: Path,
    profile: str,
    seed: int,
    mebibytes: int,
) -> Manifest:
    torch.set_num_threads(1)
    c = dataclasses.replace(capabilities, assumes={*capabilities.assumes, "dense_strides"})
    names = [n for n in vocabulary.PROPERTIES if n in PLAIN - {"addressing", "immutability"}]
    suites = [
        suite(c, unsupported, n, PROFILES[profile, False], seed)
        for n in names
        if writes or n != "write"
    ]
    edges = {case for each in suites for case in each.cases[: each.edges]}
    cases = [x for x in dict.fromkeys(x for each in suites for x in each.cases) if _fileable(x)]
    cases.sort(key=lambda case: _bytes(case) / (_EDGE_WORTH if case in edges else 1))
    # A statistical failure counts only if it repeats on other numbers, so those go in too.
    groups = [
        [x, *confirmations(x)]
        if x.inputs in vocabulary.DENSE_INPUTS and x.property != "write"
        else [x]
        for x in cases
    ]
    sizes = itertools.accumulate(_bytes(group[0]) * len(group) for group in groups)
    kept = [group for group, size in zip(groups, sizes, strict=True) if size <= mebibytes << 20]
    if not kept:
        raise CannotRun(f"no case fits the declaration and {mebibytes} MiB")
    left_out = [_UNFILEABLE]
    if len(kept) < len(groups):
        left_out.append(f"{len(groups) - len(kept):,} cases did not fit the pack's {mebibytes} MiB")
    covered: dict[str, set[str]] = {}
    for case, *_ in kept:
        for dimension, values in coverage_of(case).items():
            covered.setdefault(dimension, set()).update(values)
    left_out += uncovered(to_cover(c), covered)

    entries = []
    for case in dict.fromkeys(case for group in kept for case in group):
        data = save(_tensors(case, c, writes))
        # Named by content, so that outputs left from another pack can never be taken for its own.
        name = f"{case.property}-{hashlib.sha256(data).hexdigest()[:12]}"
        write_atomically(folder / f"{name}.in.safetensors", data)
        entries.append(
            Entry(f"{name}.in.safetensors", f"{name}.out.safetensors", casefile.fields_of(case))
        )
    manifest = Manifest(
        capabilities=declaration.to_fields(c), writes=writes, left_out=left_out, cases=entries
    )
    write_atomically(
        folder / "manifest.json", msgspec.json.format(msgspec.json.encode(manifest), indent=1)
    )
    return manifest


def _fileable(case: Case) -> bool:
    return all(HAZARDS[name].kind != "addresses" for name in case.hazards)


def _bytes(case: Case) -> int:
    rows = (case.tokens + case.padding) * (case.heads + case.kv_heads) * case.head_size
    cache = case.pool_elements * vocabulary.element_bytes(case.cache_dtype)
    return 2 * (cache + rows * vocabulary.element_bytes(case.dtype))


def _tensors(case: Case, c: Capabilities, writes: bool) -> dict[str, Tensor]:
    """Every field of the batch. Its plain numbers are tensors of no dimensions, and 0 is off."""
    batch = Fixture(case, inputs.build(case), c.layout_of(case), "cpu").batch
    if not writes:
        reference_write(batch, c.layout_of(case))
    tensors = {
        name: x.clone(memory_format=torch.contiguous_format)
        for name, x in vars(batch).items()
        if isinstance(x, Tensor)
    }
    integers = ("num_actual_tokens", "max_query_len", "max_seq_len", "page_size", "causal")
    for name in (*integers, "window", "chunk", "latent", "shares_cache"):
        tensors[name] = torch.tensor(getattr(batch, name) or 0, dtype=torch.int32)
    for name in ("scale", "softcap"):
        tensors[name] = torch.tensor(getattr(batch, name) or 0, dtype=torch.float32)
    for name, known in (("attn_type", vocabulary.ATTN_TYPES), ("layout", vocabulary.LAYOUTS)):
        tensors[name] = torch.tensor(known.index(getattr(batch, name)), dtype=torch.int32)
    return tensors
