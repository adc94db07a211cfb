"""What kvgate and the watched workers tell each other.

A worker sends one `Greeting`, and then a `Step` for each step that it records. Each message is a
line of JSON, followed by the bytes of its tensors.
"""

import math
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor

M = TypeVar("M")
Tensors = dict[str, Tensor]

ORDERS_VARIABLE = "KVGATE_WATCH"
_ALIGNMENT = 64  # bytes


class Orders(msgspec.Struct):
    """What the workers are to record. They find it as JSON in their environment."""

    folder: str  # Only its owner can enter it.
    budget: float | None  # the share of the server's time, or None to record everything
    layers: list[int] = []  # With none, the worker chooses.

    @property
    def socket(self) -> Path:
        return Path(self.folder, "socket")

    @property
    def errors(self) -> Path:
        """The file in which each worker that gives up adds a line with its reason."""
        return Path(self.folder, "errors")


class Layer(msgspec.Struct):
    """A layer whose queries and outputs are recorded."""

    name: str
    backend: str
    owner: str  # the layer that writes the keys which this one reads, usually itself
    group: int  # Layers in one group have the same slots and the same block table.
    page_size: int
    slots: int  # in the whole pool
    kv_dtype: str
    settings: dict[str, Any]  # fields of a `Batch`, such as `window`


class Greeting(msgspec.Struct):
    model: str
    version: str
    device: str
    rank: int
    workers: int
    layers: list[Layer]
    tracked: list[str]  # the layers whose outputs are searched for NaN, in the model's order
    left_out: dict[str, list[str]]  # for each reason, the layers that cannot be judged
    sees_every_write: bool  # It is false if pages may also come from elsewhere.


class Step(msgspec.Struct):
    """One run of the model. Its tensors have these names:

    - "starts", "tokens", "positions" and "slots" describe the batch, as in vLLM.
    - "sums" is [tracked layers, tokens], and holds the sum of each row of each output.
    - "missed.GROUP" marks the slots that changed unrecorded since the last recorded step.
    - "LAYER.key" and "LAYER.value" are what each layer that writes was given.
    - "LAYER.query", "LAYER.output" and "table.GROUP" cover only the sampled requests.
    - "LAYER.pages" are copies of the pages that those requests wrote, with the ids "pages.GROUP".
    - "LAYER.sinks", "LAYER.k_scale" and the like are a layer's weights.
    """

    number: int  # counted from 1, unrecorded steps included
    requests: list[str]
    prompts: dict[str, list[int]]  # of the requests that begin or resume in this step
    ended: list[str]
    sampled: tuple[int, int]  # a range of `requests`, which may be empty
    first_sampled_row: int
    is_graph: bool  # whether the whole step was the replay of a CUDA graph


class Form(NamedTuple):
    """Where a tensor lies among the bytes that follow a message."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int

    def within(self, content: Tensor) -> Tensor:
        return content[self.start : self.stop].view(getattr(torch, self.dtype)).view(self.shape)


def forms_of(tensors: Tensors) -> tuple[dict[str, Form], int]:
    """Lay tensors out one after the other, and return their forms and their bytes in all."""
    forms, start = {}, 0
    for name, x in tensors.items():
        dtype = str(x.dtype).removeprefix("torch.")
        forms[name] = Form(dtype, tuple(x.shape), start, start + x.nbytes)
        start += math.ceil(x.nbytes / _ALIGNMENT) * _ALIGNMENT
    return forms, start


def send(
    file: BufferedIOBase, message: Greeting | Step, forms: dict[str, Form], content: Tensor
) -> None:
    file.write(msgspec.json.encode((message, forms, len(content))) + b"\n")
    file.write(content.numpy().data)
    file.flush()


def receive(file: BufferedIOBase, kind: type[M]) -> tuple[M, Tensors]:
    """Return the next message. Raise EOFError if the worker has gone before it was whole."""
    if not (line := file.readline()).endswith(b"\n"):
        raise EOFError
    message, forms, size = msgspec.json.decode(line)
    content = torch.empty(size, dtype=torch.uint8)
    if file.readinto(content.numpy().data) < size:
        raise EOFError
    tensors = {name: Form(*form).within(content) for name, form in forms.items()}
    return msgspec.convert(message, kind), tensors
