"""What kvgate and the watched workers tell each other.

A worker sends one `Greeting`, and then a `Step` for each step that it records. Each message is a
line of JSON, followed by the bytes of its tensors.
"""

from io import BufferedIOBase
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor

M = TypeVar("M")
Tensors = dict[str, Tensor]

ORDERS_VARIABLE = "KVGATE_WATCH"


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


def send(file: BufferedIOBase, message: Greeting | Step, tensors: Tensors) -> None:
    forms = {name: (str(x.dtype).removeprefix("torch."), x.shape[:]) for name, x in tensors.items()}
    file.write(msgspec.json.encode((message, forms), enc_hook=list) + b"\n")
    for x in tensors.values():
        file.write(_bytes_of(x.contiguous()))
    file.flush()


def receive(file: BufferedIOBase, kind: type[M]) -> tuple[M, Tensors]:
    """Return the next message. Raise EOFError if the worker has gone before it was whole."""
    if not (line := file.readline()).endswith(b"\n"):
        raise EOFError
    message, forms = msgspec.json.decode(line)
    tensors = {}
    for name, (dtype, shape) in forms.items():
        x = tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype))
        if file.readinto(_bytes_of(x)) < x.nbytes:
            raise EOFError
    return msgspec.convert(message, kind), tensors


def _bytes_of(x: Tensor) -> memoryview:
    return x.view(-1).view(torch.uint8).numpy().data
