"""A batch of any operation as named tensors, which is how packs and captures hold it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from kvgate.core.errors import unknown
from kvgate.properties.arrays import as_tensor, checked_tensor
from kvgate.properties.formats.row_formats import as_plain
from kvgate.reference.formats import RowFormat


def as_tensors(batch: Any, floats: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Return every field of a batch as a tensor of its own.

    A number becomes a tensor of no dimensions, and is 0 if it is off. A text or a row format
    becomes the bytes of its JSON, unless the batch's `NUMBERED` lists the texts of that field.
    """
    tensors, numbered = {}, getattr(batch, "NUMBERED", {})
    for name, kind in _kinds(type(batch)).items():
        value = getattr(batch, name)
        if isinstance(value, Tensor):
            tensors[name] = dense_copy(value)
        elif name in numbered:
            tensors[name] = torch.tensor(numbered[name].index(value), dtype=torch.int32)
        elif isinstance(value, str | RowFormat):
            text = msgspec.json.encode(value if isinstance(value, str) else as_plain(value))
            tensors[name] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        elif kind.startswith(("bool", "int", "float")):
            tensors[name] = torch.tensor(
                value or 0, dtype=floats if "float" in kind else torch.int32
            )
    return tensors


def dense_copy(x: Tensor) -> Tensor:
    return x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def from_tensor(batch_type: Any, name: str, tensor: Tensor) -> Any:
    """Return the value of one field, from the tensor that `as_tensors` made of it."""
    kind, numbered = _kinds(batch_type).get(name, "Tensor"), getattr(batch_type, "NUMBERED", {})
    if "Tensor" in kind:
        return tensor
    if name not in numbered and not kind.startswith(("bool", "int", "float")):
        return msgspec.json.decode(tensor.view(torch.uint8).numpy().tobytes())
    if tensor.numel() != 1:
        raise ValueError(f"{name} must be one number, not of shape {list(tensor.shape)}")
    number = tensor.item()
    if name in numbered:
        if number not in range(len(numbered[name])):
            raise ValueError(
                f"{name} is {number}, which is no index into {', '.join(numbered[name])}"
            )
        return numbered[name][int(number)]
    if kind == "bool":
        return bool(number)
    return None if "None" in kind and not number else number


def checked_batch(
    batch_type: Any, given: Mapping[str, Any], axes: Mapping[str, Sequence[str]]
) -> Any:
    """Return a batch of a user's values, with its tensors on the CPU.

    A name that is no field raises a TypeError, and so does a missing field. A tensor whose shape
    does not fit `axes` raises a ValueError.
    """
    kinds, fields, sizes = _kinds(batch_type), {}, dict[str, int]()
    for name, value in given.items():
        if name not in kinds:
            raise TypeError(unknown("argument", name, kinds))
        value = as_tensor(value)
        if "Tensor" in kinds[name] and isinstance(value, list | float):
            value = torch.as_tensor(value)
        if kinds[name] in ("bool", "int"):
            value = _checked_scalar(name, value, bool if kinds[name] == "bool" else int)
        if name in axes and (value is not None or "None" not in kinds[name]):
            shape = checked_tensor(name, value, *map(sizes.get, axes[name])).shape
            sizes |= dict(zip(axes[name], shape, strict=True))
        fields[name] = value.detach().cpu() if isinstance(value, Tensor) else value
    return batch_type(**{name: None for name in kinds if _is_optional(batch_type, name)} | fields)


def _checked_scalar(name: str, value: Any, kind: type) -> Any:
    try:
        return msgspec.convert(value.tolist() if hasattr(value, "tolist") else value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} cannot be {repr(value)[:60]}: {error}") from None


def _is_optional(batch_type: Any, name: str) -> bool:
    has_default = batch_type.__dataclass_fields__[name].default is not dataclasses.MISSING
    return "None" in _kinds(batch_type)[name] and not has_default


def _kinds(batch_type: Any) -> dict[str, str]:
    """Return each field's annotation as text, such as "Tensor | None"."""
    fields = dataclasses.fields(batch_type)
    return {x.name: x.type.__name__ if isinstance(x.type, type) else str(x.type) for x in fields}
