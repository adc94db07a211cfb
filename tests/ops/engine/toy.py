"""A toy engine with no pages, which shows the referee right steps and spoilt ones."""

import itertools

import torch

from kvgate.properties.ops.engine.backend import Backend, Capabilities
from kvgate.properties.ops.engine.model import Chunk, LayerCall, Step
from kvgate.reference.attention import Options, attend


class Toy(Backend):
    """Serves one request at a time: its whole prompt, and then one token in each step."""

    capabilities = Capabilities(dtypes=["float16"], page_sizes=[16])

    def serve(self, workload):
        for number, request in enumerate(workload.model.requests):
            ends = [0, *range(len(request.prompt), len(request.prompt + request.answer))]
            for count, (first, end) in enumerate(itertools.pairwise(ends), 1):
                rows, positions = slice(0, end - first), list(range(first, end))
                chunk = Chunk(number, rows, request.text(end)[first:], positions)
                layers = [self.call(workload, n, chunk) for n in range(len(workload.case.layers))]
                yield Step([chunk], layers, [], {number: request.answer[:count]})

    def call(self, workload, layer, chunk):
        model, page = workload.model, workload.case.page_size
        query, key, value = model.project(layer, model.histories(chunk))
        positions, options = torch.tensor(chunk.positions), Options(query.shape[-1] ** -0.5)
        output = attend(query[positions], key, value, positions, options).output.to(model.dtype)
        first_page = 100 * (1 + chunk.request)
        slots = [first_page * page + position for position in chunk.positions]
        return LayerCall(output, slots, [list(range(first_page, first_page + 100))], page, [])


class Spoilt(Toy):
    """Passes the toy's list of steps through `spoil`."""

    def __init__(self, spoil):
        self.spoil = spoil

    def serve(self, workload):
        yield from self.spoil(list(super().serve(workload)))


class Obedient(Toy):
    """Never runs a request that is to be aborted, where the plain toy ignores the abort."""

    def serve(self, workload):
        for step in super().serve(workload):
            if workload.model.requests[step.chunks[0].request].aborted is None:
                yield step
