"""Write the gate's single-step cases as files, for a port that cannot be called from here."""

import dataclasses
import secrets
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import save
from torch import Tensor

from kvgate.core import vocabulary
from kvgate.core.atomic import write_atomically
from kvgate.core.errors import CannotRun
from kvgate.ports.manifest import Manifest, PackEntry, includes_the_write
from kvgate.properties import operations
from kvgate.properties.checks.evaluate import confirmations
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.search.suite import PROFILES, suite
from kvgate.properties.spec import casefile, coverage, declaration
from kvgate.properties.tensor_files import as_tensors

_EDGE_WORTH = 16  # drawn cases, when there is not room for all


def export(
    backend: Any,
    properties: list[str],
    folder: Path,
    profile: str,
    seed: int,
    mebibytes: int,
) -> Manifest:
    """Write a pack with the cases of these properties. The backend's kernels are not called."""
    torch.set_num_threads(1)
    unsupported = BackendUnderTest(backend, backend.capabilities).refusal
    c, writes = backend.capabilities, "write" in properties
    c = dataclasses.replace(c, assumes={*c.assumes, "dense_strides"})
    main = operations.must_cover_each_value(properties)
    suites = [
        suite(c, unsupported, x, PROFILES[profile, False], seed, x in main) for x in properties
    ]
    required = {case for each in suites for case in each.required}
    edges = {case for each in suites for case in each.edges}
    every = dict.fromkeys(case for each in suites for case in each.cases)
    cases = [case for case in every if not case.has_hazard_of_kind("addresses")]
    cases.sort(key=lambda x: (x not in required, _bytes(x) / (_EDGE_WORTH if x in edges else 1)))
    kept, room = list[Any](), mebibytes << 20
    for case in cases:
        # A statistical failure counts only if it repeats on other numbers, so those go in too.
        dense = case.inputs in vocabulary.DENSE_INPUTS and operations.of(case).name == "attention"
        group = [case, *confirmations(case)] if dense else [case]
        if (size := _bytes(case) * len(group)) <= room:
            kept, room = kept + group, room - size
    if not kept:
        raise CannotRun(f"no case fits the declaration and {mebibytes} MiB")
    left_out, too_large = list[str](), f"did not fit the pack's {mebibytes} MiB"
    if missing := len(set(cases) - set(kept)):
        left_out.append(f"{missing:,} cases {too_large}")
    met = {requirement for case in kept for requirement in coverage.met_by(case)}
    requirements = [
        (requirement, "" if requirement in met else reason or f"its case {too_large}")
        for each in suites
        for requirement, reason in each.requirements.items()
    ]

    _set_aside_pack(folder)
    # A port names its outputs after its inputs, so those of another export are never taken.
    export_id, entries = secrets.token_hex(4), []
    for number, case in enumerate(dict.fromkeys(kept)):
        name = f"{case.property}-{export_id}-{number}"
        inputs, outputs = f"{name}.in.safetensors", f"{name}.out.safetensors"
        write_atomically(folder / inputs, save(_tensors(case, c, writes)))
        entries.append(PackEntry(inputs, outputs, casefile.fields_of(case)))
    manifest = Manifest(
        capabilities=declaration.to_fields(c),
        writes=writes,
        left_out=left_out,
        requirements=requirements,
        cases=entries,
    )
    text = msgspec.json.format(msgspec.json.encode(manifest), indent=1)
    write_atomically(folder / "manifest.json", text)
    return manifest


def _set_aside_pack(folder: Path) -> None:
    """Move the previous pack to `earlier-pack`, in place of the one before it."""
    patterns = "manifest.json", "*.in.safetensors", "*.out.safetensors"
    if files := [path for pattern in patterns for path in folder.glob(pattern)]:
        (earlier := folder / "earlier-pack").mkdir(exist_ok=True)
        for path in [path for pattern in patterns for path in earlier.glob(pattern)]:
            path.unlink()
        for path in files:
            path.replace(earlier / path.name)


def _bytes(case: Any) -> int:
    """Return about how large a case's file is."""
    if not isinstance(case, Case):
        return 3 * case.elements * vocabulary.element_bytes(case.dtype)
    rows = (case.tokens + case.padding) * (case.heads + case.kv_heads) * case.head_size
    cache = case.elements * vocabulary.element_bytes(case.cache_dtype)
    return 2 * (cache + rows * vocabulary.element_bytes(case.dtype))


def _tensors(case: Any, c: Any, writes: bool) -> dict[str, Tensor]:
    """Return the arguments of a case's first call. The oracle does any write that comes before."""
    oracle = Backend()
    oracle.capabilities = c
    if isinstance(case, Case):
        oracle.capabilities = dataclasses.replace(c, forward_writes_cache=False)
    operation = (
        operations.named("write") if writes and includes_the_write(case) else operations.of(case)
    )
    return as_tensors(operation.call_for(BackendUnderTest(oracle, oracle.capabilities), case).batch)
