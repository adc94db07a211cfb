"""The tensors through which the ideal model's numbers reach an engine's attention layers."""

import torch
from torch import Tensor

from kvgate.properties.ops.engine.model import VOCABULARY, Chunk, IdealModel

_LOGIT = 30.0  # of the predicted token; all the others are 0


class Buffers:
    """A CUDA graph runs no Python, so each step's numbers are put into the same tensors.

    They are made on torch's default device, which an engine sets while it builds a model.
    """

    def __init__(self, ideal: IdealModel, rows: int) -> None:
        self._ideal, numbers = ideal, range(len(ideal.layers))
        self._inputs = [[_repeated(x, rows) for x in ideal.project(n, [0])] for n in numbers]
        self._outputs = [torch.zeros_like(query) for query, _, _ in self._inputs]
        self._predicted = torch.zeros(rows, dtype=torch.int64)

    def prepare(self, chunks: list[Chunk]) -> None:
        """Set the numbers of a step's tokens. Padding keeps those of earlier steps."""
        ideal = self._ideal
        histories = [x for chunk in chunks for x in ideal.histories(chunk)[-len(chunk.tokens) :]]
        predicted = [token for chunk in chunks for token in ideal.next_tokens(chunk)]
        self._predicted[: len(predicted)] = torch.tensor(predicted)
        for number, inputs in enumerate(self._inputs):
            for tensor, rows in zip(inputs, ideal.project(number, histories), strict=True):
                tensor[: len(rows)] = rows

    def inputs(self, layer: int, rows: int) -> list[Tensor]:
        """Return a layer's queries, keys and values, each as [rows, heads * head_size]."""
        return [tensor[:rows].flatten(1) for tensor in self._inputs[layer]]

    def keep_output(self, layer: int, output: Tensor) -> None:
        kept = self._outputs[layer][: len(output)]
        kept.copy_(output.view_as(kept))

    def output(self, layer: int, rows: int) -> Tensor:
        return self._outputs[layer][:rows].to("cpu", copy=True)

    def logits(self, rows: int) -> Tensor:
        device = self._predicted.device
        logits = torch.zeros(rows, VOCABULARY, dtype=self._ideal.dtype, device=device)
        return logits.scatter_(1, self._predicted[:rows, None], _LOGIT)


def _repeated(row: Tensor, rows: int) -> Tensor:
    return torch.empty(rows, *row.shape[1:], dtype=row.dtype).copy_(row)
