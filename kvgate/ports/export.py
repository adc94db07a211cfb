"""Write the gate's single-step cases as files, for a port that cannot be called from here."""

import dataclasses
import secrets
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from safetensors.torch import save
from torch import Tensor

from kvgate.core import vocabulary
from kvgate.core.atomic import write_atomically
from kvgate.core.errors import CannotRun
from kvgate.ports.manifest import CARRIED, Entry, Manifest
from kvgate.properties.checks.evaluate import confirmations
from kvgate.properties.ops.attention.backend import reference_write
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.hazards import HAZARDS
from kvgate.properties.ops.attention.inputs.build import build
from kvgate.properties.ops.attention.inputs.capture_file import as_tensors
from kvgate.properties.ops.attention.memory.placed import PlacedBatch
from kvgate.properties.search.suite import PROFILES, suite
from kvgate.properties.spec import casefile, coverage, declaration

_EDGE_WORTH = 16  # drawn cases, when there is not room for all


def export(
    capabilities: Capabilities,
    unsupported: Callable[[Case], str | None],
    writes: bool,
    folder: Path,
    profile: str,
    seed: int,
    mebibytes: int,
    attends: bool = True,
) -> Manifest:
    """`writes` and `attends` say which halves of a step the port does."""
    torch.set_num_threads(1)
    c = dataclasses.replace(capabilities, assumes={*capabilities.assumes, "dense_strides"})
    names = [name for name in CARRIED if (writes if name == "write" else attends)]
    # Each declared value is required of attention, or else of the write.
    main = "visibility" if attends else "write"
    suites = [
        suite(c, unsupported, name, PROFILES[profile, False], seed, name == main) for name in names
    ]
    required = {case for each in suites for case in each.required}
    edges = {case for each in suites for case in each.edges}
    cases = [x for x in dict.fromkeys(x for each in suites for x in each.cases) if _fileable(x)]
    cases.sort(key=lambda x: (x not in required, _bytes(x) / (_EDGE_WORTH if x in edges else 1)))
    kept, room = list[Case](), mebibytes << 20
    for case in cases:
        # A statistical failure counts only if it repeats on other numbers, so those go in too.
        dense = case.inputs in vocabulary.DENSE_INPUTS and case.property != "write"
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
        entries.append(Entry(inputs, outputs, casefile.fields_of(case)))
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


def _fileable(case: Case) -> bool:
    return all(HAZARDS[name].kind != "addresses" for name in case.hazards)


def _bytes(case: Case) -> int:
    rows = (case.tokens + case.padding) * (case.heads + case.kv_heads) * case.head_size
    cache = case.pool_elements * vocabulary.element_bytes(case.cache_dtype)
    return 2 * (cache + rows * vocabulary.element_bytes(case.dtype))


def _tensors(case: Case, c: Capabilities, writes: bool) -> dict[str, Tensor]:
    batch = PlacedBatch(c.as_placed(case), build(case), c.layout_of(case), "cpu").batch
    if not writes:
        reference_write(batch, c.layout_of(case))
    return as_tensors(batch)
