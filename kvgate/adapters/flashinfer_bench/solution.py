"""The target `solution.json`. Its definition gives the capabilities and the arguments."""

import hashlib
import importlib
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import torch
from torch import Tensor

from kvgate.adapters.flashinfer_bench import files
from kvgate.adapters.flashinfer_bench.agreement import require_agreement
from kvgate.adapters.flashinfer_bench.contract import require_conforming
from kvgate.core import jsonfile
from kvgate.core.atomic import write_atomically
from kvgate.core.errors import MADE_UP_PACKAGES, CannotRun, located
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.batch import Batch

_PYTHON = ("python", "triton", "tilelang")
_agreed: set[bytes] = set()  # the definitions whose references have passed in this process


def arguments(definition: files.Definition, b: Batch) -> dict[str, Any]:
    """Return the definition's inputs, in its order. MLA's inputs are views that are not dense."""
    query, rank = b.query[: b.num_actual_tokens], b.output.shape[2]
    known = {
        "q": query,
        "k_cache": b.key_cache,
        "v_cache": b.value_cache,
        "q_nope": query[..., :rank],
        "ckv_cache": b.key_cache[:, :, 0, :rank],
        "q_pe": query[..., rank:],
        "kpe_cache": b.key_cache[:, :, 0, rank:],
        "qo_indptr": b.query_start_loc,
        "kv_indptr": b.kv_indptr,
        "kv_indices": b.kv_indices,
        "kv_last_page_len": _last_page_lens(definition, b),
        "sm_scale": b.scale,
    }
    return {name: known[name] for name in definition.inputs}


def _last_page_lens(definition: files.Definition, b: Batch) -> Tensor | None:
    """Return the last pages' lengths, with a spare entry if the definition's shape has one."""
    spec, lens = definition.inputs.get("kv_last_page_len"), b.kv_last_page_lens
    if spec and lens is not None and spec.shape == definition.inputs["kv_indptr"].shape:
        return torch.cat([lens, lens[-1:]])
    return lens


def backend_in(path: Path) -> Backend:
    """Return the solution in a file, once its definition has been shown to mean plain attention.

    A definition's file stands for its reference, which the gate itself then judges.
    """
    solution, definition, where = files.load(path)
    if where != path:  # this comes first, as a solution's code may change torch or the judge
        _check_reference(definition)
    in_python = solution.spec.language in _PYTHON
    run = _imported(solution) if in_python else _built(path, where, solution)
    return SolutionBackend(definition, run, solution.spec.destination_passing_style)


def _check_reference(definition: files.Definition) -> None:
    if (key := msgspec.json.encode(definition)) in _agreed:
        return
    try:
        run = _imported(files.reference_of(definition))
    except Exception as error:
        what = f"the reference of the definition {definition.name}"
        raise CannotRun(f"cannot load {what}: {located(error)}") from None
    require_agreement(definition, SolutionBackend(definition, run, fills_outputs=False))
    _agreed.add(key)


class SolutionBackend(Backend):
    slow_to_load = True  # its definition's reference is judged first

    def __init__(
        self, definition: files.Definition, run: Callable[..., Any], fills_outputs: bool
    ) -> None:
        self.definition, self.capabilities = definition, definition.capabilities()
        self._run, self._fills_outputs = run, fills_outputs
        self._copies: dict[str, Tensor] = {}

    def forward(self, batch: Batch) -> Any:
        given, output = arguments(self.definition, batch), batch.output[: batch.num_actual_tokens]
        require_conforming(self.definition, given, output)
        dense = {name: self._dense(name, x) for name, x in given.items()}
        if self._fills_outputs:
            lse = output.new_full(output.shape[:2], math.nan, dtype=torch.float32)
            results: Any = (output, lse)[: len(self.definition.outputs)]
            self._run(*dense.values(), *results)
        else:
            results = self._run(*dense.values())
        for name, x in given.items():
            if dense[name] is not x:
                x.copy_(dense[name])  # so that a change to an input shows
        return _with_natural_lse(results, [*self.definition.outputs])

    def _dense(self, name: str, x: Any) -> Any:
        """Return `x` or a dense copy. A copy keeps its address while its shape lasts."""
        if not isinstance(x, Tensor) or x.is_contiguous() or self.definition.op_type != "mla_paged":
            return x
        if name not in self._copies or self._copies[name].shape != x.shape:
            self._copies.pop(name, None)
            self._copies[name] = x.new_empty(x.shape)
        return self._copies[name].copy_(x)


def _with_natural_lse(results: Any, names: list[str]) -> Any:
    """Convert a solution's LSE from base 2. Leave a malformed result for the gate to report."""
    if isinstance(results, dict):
        results = [results.get(name) for name in names]
    if isinstance(results, tuple | list) and len(results) == 2 and isinstance(results[1], Tensor):
        return results[0], results[1] * math.log(2)
    return results


def _imported(solution: files.Solution) -> Callable[..., Any]:
    """Write the sources as a package and import the entry point. Triton needs real files."""
    package = "solution_" + hashlib.sha256(msgspec.json.encode(solution.sources)).hexdigest()[:16]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvgate")
    for source in solution.sources:
        write_atomically(root / package / source.path, source.content.encode())
    MADE_UP_PACKAGES.add(package)
    sys.path.append(str(root))
    importlib.invalidate_caches()
    file, _, function = solution.spec.entry_point.partition("::")
    module = ".".join([package, *PurePosixPath(file).with_suffix("").parts])
    return getattr(importlib.import_module(module), function)


def _built(path: Path, definition: Path, solution: files.Solution) -> Callable[..., Any]:
    try:
        from flashinfer_bench.compile import BuilderRegistry
        from flashinfer_bench.data import Definition, Solution
    except ImportError as error:
        what = f"a solution in {solution.spec.language}"
        raise CannotRun(f"to build {what}, install kvgate[flashinfer-bench]: {error}") from None
    return BuilderRegistry.get_instance().build(
        jsonfile.load(definition, Definition.model_validate, files.MEBIBYTES),
        jsonfile.load(path, Solution.model_validate, files.MEBIBYTES),
    )
