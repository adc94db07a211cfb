"""A call that someone else made: how it is judged, and how a safetensors file holds it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialised
from torch import Tensor

from kvgate.core.atomic import write_atomically
from kvgate.core.errors import CannotRun
from kvgate.core.jsonfile import one_line
from kvgate.core.precision import Precision
from kvgate.properties import operations, registry, tensor_files
from kvgate.properties.arrays import as_tensor, checked_tensor
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.judge.judgement import Judgement
from kvgate.properties.spec.backend import BaseBackend
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.declaration import capabilities_for

if TYPE_CHECKING:
    from kvgate.properties.operation import Operation

VERSION = 2  # Version 2 adds the LSE, the step's write, other operations, and most of the metadata.
MAX_BYTES = 2**30
_AFTER = "after."  # This leads the name of a result, or of an argument as the call left it.


class GivenCall(NamedTuple):
    operation: Operation[Any, Any]
    batch: Any  # as it was before the call
    after: dict[str, Tensor]  # the results, and the arguments that the call changed
    capabilities: Any  # They hold the precision, and say whether there is an LSE.

    @classmethod
    def of(
        cls, name: str, fields: Mapping[str, Any], after: Mapping[str, Any], precision: Precision
    ) -> GivenCall:
        """`after` has the first result under the name "", and all else under its own name."""
        operation = operations.named(name)
        batch = operation.batch_from(fields)
        given = {name: x for name, x in after.items() if x is not None}
        own_type = capabilities_for(registry.case_types()[operation.properties[0].name])
        c = own_type(precision=precision, features=given.keys() & {"lse"})
        results, changes = list(operation.results(batch, c)), operation.changed_in(batch)
        if "" in given:
            given[results[0] if results else "an output"] = given.pop("")
        if given.keys() != {*results, *changes}:
            wanted = [f"its {x}" for x in results] + [f"{x} in `after`" for x in changes]
            raise TypeError(
                f"{name} needs {', '.join(wanted)}, but got {', '.join(given) or 'none'}"
            )
        tensors = {}
        for key, value in given.items():
            x, before = as_tensor(value), getattr(batch, key) if key in changes else None
            shape = [None] * getattr(x, "ndim", 1) if before is None else before.shape
            tensors[key] = checked_tensor(key, x, *shape).cpu()
            if before is not None and x.dtype != before.dtype:
                raise ValueError(f"{key} was {before.dtype}, and is {x.dtype} in `after`")
        return cls(operation, batch, tensors, c)

    @property
    def case(self) -> BaseCase:
        return BaseCase(property=self.operation.properties[0].name, capture="")

    def judge(self) -> Judgement:
        """Judge the call as the gate would. A ValueError means that it has no right answer."""
        operation, tested = self.operation, BackendUnderTest(BaseBackend(), self.capabilities)
        kernel = operation.played_back(lambda name, form: self.after[name], self.capabilities)
        try:
            return operation.judge(operation.placed(tested, self.case, self.batch), kernel)
        except Stopped as stop:
            return Judgement([stop.failure])
        except Inconclusive as reason:
            raise ValueError(f"the call has no right answer: {reason}") from None
        except (RuntimeError, IndexError) as error:  # The oracle could not use the tensors.
            raise ValueError(f"the tensors do not fit together: {one_line(error)}") from None

    def save(self, path: Path) -> None:
        tensors = tensor_files.as_tensors(self.batch, torch.float64)
        tensors |= {_AFTER + name: tensor_files.dense_copy(x) for name, x in self.after.items()}
        orders = {
            name: x.dim_order()
            for name, x in vars(self.batch).items()
            if isinstance(x, Tensor) and list(x.dim_order()) != list(range(x.ndim))
        }
        metadata = {
            "kvgate_operation": self.operation.name,
            "kvgate_precision": msgspec.json.encode(self.capabilities.precision).decode(),
            "kvgate_axis_orders": msgspec.json.encode(orders).decode(),
        }
        write(path, tensors, metadata)


def write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """A capture may hold the activations of a server's users, so it is a private file."""
    content = serialised(tensors, metadata | {"kvgate_capture": str(VERSION)})
    write_atomically(path, content, is_private=True)


def save_as_given(path: Path, arguments: Mapping[str, Any], reason: Exception) -> None:
    """Write arguments that do not fit together. Those that are no tensors go into the metadata."""
    values = {name: as_tensor(x) for name, x in arguments.items() if x is not None}
    tensors = {n: tensor_files.dense_copy(x) for n, x in values.items() if isinstance(x, Tensor)}
    metadata = {name: repr(x) for name, x in values.items() if name not in tensors}
    write(path, tensors, metadata | {"kvgate_unreadable": str(reason)})


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open a capture. Any fault of the file, here or in the block, becomes one line."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("a capture may hold at most 1 GiB: capture fewer `sequences`")
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("kvgate_capture", str(VERSION))
            if version not in ("1", "2"):
                raise ValueError(
                    f"its version is {version!r}, and this kvgate reads versions 1 and 2"
                )
            if reason := metadata.get("kvgate_unreadable"):
                raise ValueError(f"it holds a call whose tensors did not fit together: {reason}")
            yield file
    except OSError as error:
        raise CannotRun(f"{path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise CannotRun(f"{path}: not a whole safetensors file: {one_line(error)}") from None
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise CannotRun(f"{path}: {one_line(error)}") from None


def operation_in(path: Path) -> Operation[Any, Any]:
    with opened(path) as file:
        name = (file.metadata() or {}).get("kvgate_operation")
        return operations.named(name) if name else operations.owner_of(registry.default_property())


def precision_in(file: Any) -> Precision:
    return msgspec.json.decode(
        (file.metadata() or {}).get("kvgate_precision", "{}"), type=Precision
    )


def _in_axis_order(x: Tensor, order: list[int]) -> Tensor:
    """Return a copy whose axes lie in memory in this order, the outermost first."""
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"kvgate_axis_orders: {order} is no order of {x.ndim} axes")
    return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)


def read(path: Path) -> GivenCall:
    operation, fields, after = operation_in(path), {}, {}
    with opened(path) as file:
        saved_orders = (file.metadata() or {}).get("kvgate_axis_orders", "{}")
        orders = msgspec.json.decode(saved_orders, type=dict[str, list[int]])
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_tensor(name)
            tensor = _in_axis_order(tensor, orders.get(name, list(range(tensor.ndim))))
            if name.startswith(_AFTER):
                after[name.removeprefix(_AFTER)] = tensor
            else:
                fields[name] = tensor_files.from_tensor(operation.batch_type, name, tensor)
        return GivenCall.of(operation.name, fields, after, precision_in(file))
