"""A case as a workload of FlashInfer-Bench, which a trace names as its input."""

from pathlib import Path
from typing import Any

from safetensors.torch import save

from kvgate.adapters.flashinfer_bench.files import Definition
from kvgate.adapters.flashinfer_bench.solution import arguments
from kvgate.core.atomic import write_atomically
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.checks.step import written_batch
from kvgate.properties.ops.attention.hazards import HAZARDS
from kvgate.properties.spec import casefile

_MOST_ELEMENTS = 2**24  # in a cache that is saved


def save_workload(definition: Definition, case: Case, folder: Path) -> dict[str, Any]:
    """Return the case's workload. If the case is one small step, save its tensors in `folder`."""
    name = Path(casefile.filename(case)).stem
    workload: dict[str, Any] = {"uuid": f"kvgate-{name}", "axes": {}, "inputs": {}}
    has_huge_pool = any(HAZARDS[hazard].kind == "addresses" for hazard in case.hazards)
    if has_huge_pool or case.script or case.excerpt or case.elements > _MOST_ELEMENTS:
        return workload
    tensors, file = arguments(definition, written_batch(case)), f"workloads/{name}.safetensors"
    workload["inputs"]["sm_scale"] = {"type": "scalar", "value": tensors.pop("sm_scale")}
    for key, tensor in tensors.items():
        workload["inputs"][key] = {"type": "safetensors", "path": file, "tensor_key": key}
        for axis, size in zip(definition.inputs[key].shape or (), tensor.shape, strict=False):
            if axis in definition.axes and definition.axes[axis].type == "var":
                workload["axes"][axis] = size
    dense = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    write_atomically(folder / file, save(dense))
    return workload
