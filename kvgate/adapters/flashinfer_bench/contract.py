"""Check a solution's tensors against its definition's shapes, dtypes and constraints.

A definition that asks for other tensors than the gate's is refused. Otherwise its solutions would
be judged on inputs that they were not written for.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvgate.adapters.flashinfer_bench.files import Definition
from kvgate.core.errors import CannotRun, described


def require_conforming(definition: Definition, inputs: Mapping[str, Any], output: Tensor) -> None:
    """Raises `CannotRun` unless these inputs, and an output like this one, fit the definition."""
    lse = torch.empty(output.shape[:2], dtype=torch.float32, device="meta")
    try:
        sizes = _axis_sizes(definition, {**inputs, "output": output, "lse": lse})
        for constraint in definition.constraints:
            _require_true(constraint, sizes, inputs, on_gpu=output.is_cuda)
    except ValueError as error:
        raise CannotRun(f"kvgate cannot check the definition {definition.name}: {error}") from None


def _axis_sizes(definition: Definition, values: Mapping[str, Any]) -> dict[str, int]:
    """Return the size of each axis, which must be the same in every tensor that has the axis."""
    sizes = {name: definition.size(name) for name in definition.constant_axes()}
    for name, spec in (definition.inputs | definition.outputs).items():
        value, axes = values[name], spec.shape or []
        if isinstance(value, Tensor):
            dtype, shape = str(value.dtype).removeprefix("torch."), list(value.shape)
        else:
            dtype, shape = "float32", []
        if spec.dtype != dtype:
            raise ValueError(f"its {name} is {spec.dtype}, and kvgate's is {dtype}")
        sizes = dict(zip(axes, shape, strict=False)) | sizes
        if [sizes.get(axis) for axis in axes] != shape:
            wanted = ", ".join(f"{axis}={sizes.get(axis, '?')}" for axis in axes)
            raise ValueError(f"its {name} has the shape [{wanted}], and kvgate's has {shape}")
    return sizes


def _require_true(
    constraint: str, sizes: Mapping[str, int], inputs: Mapping[str, Any], on_gpu: bool
) -> None:
    """Raise ValueError unless a constraint holds. It runs as Python code, like the reference."""
    try:
        code = compile(constraint, "<constraint>", "eval")
        # Reading a tensor waits for the GPU, which would hide a race between streams.
        if on_gpu and inputs.keys() & code.co_names:
            return
        holds = bool(eval(code, {"torch": torch, **sizes, **inputs}))
    except Exception as error:
        raise ValueError(f"its constraint {constraint!r} raised {described(error)}") from None
    if not holds:
        raise ValueError(f"its constraint {constraint!r} rules out some of the gate's inputs")
