"""Follow the steps of one worker: keep its ledgers, look for NaN, and judge its samples."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from msgspec.structs import replace

from kvgate.core.verdict import Diagnosis, Failure, Verdict
from kvgate.watch.ledger import Chunk, Entries, Ledger, Requests
from kvgate.watch.messages import Greeting, Layer, Step, Tensors
from kvgate.watch.sample import NOT_RECORDED, Sample

FROM_ELSEWHERE = "some of the request's pages may have come from outside this worker"
_SAMPLED_QUERIES = 16


class Observation(NamedTuple):
    """The verdict on one layer's work for one request in one step."""

    layer: str
    chunk: Chunk
    verdict: Verdict
    sample: Sample | None = None
    diagnosis: Diagnosis = Diagnosis()


class Inspector:
    def __init__(self, worker: Greeting, most_bytes: int, device: str, everything: bool) -> None:
        self._worker, self._device = worker, device
        self._queries = None if everything else _SAMPLED_QUERIES
        self._owners = {layer.owner: layer for layer in worker.layers}
        self._bytes_each = most_bytes // max(1, len(self._owners))
        self._requests, self._ledgers = Requests(), dict[str, Ledger]()
        self._has_seen_nan = False
        self._stores_plainly: set[str] = set()  # A page of each was seen to hold its numbers.

    def see(self, step: Step, tensors: Tensors) -> Iterator[Observation]:
        chunks = self._requests.chunks_of(step, tensors)
        self._write(step, chunks, tensors)
        nan = None if self._has_seen_nan else self._first_nan(chunks, tensors)
        for layer in self._worker.layers:
            for index in range(*step.sampled):
                sample = self._sample(step, tensors, layer, index, chunks[index])
                if sample and (reason := sample.why_unknown):
                    yield Observation(layer.name, sample.chunk, _inconclusive(reason))
                elif nan and sample and (nan.layer, nan.chunk) == (layer.name, sample.chunk):
                    nan = nan._replace(sample=sample)
                elif sample:
                    yield self._observed(sample, tensors)
                elif chunks[index].rows:
                    yield Observation(layer.name, chunks[index], _inconclusive(NOT_RECORDED))
            if nan and nan.layer == layer.name:
                break
        if nan:
            self._has_seen_nan = True
            yield self._with_source_of_nan(nan, tensors)

    def _write(self, step: Step, chunks: list[Chunk], tensors: Tensors) -> None:
        histories = torch.tensor([history for chunk in chunks for history in chunk.histories()])
        steps = torch.full_like(histories, step.number)
        for owner, layer in self._owners.items():
            given = tensors[f"{owner}.key"], tensors[f"{owner}.value"]
            entries = Entries(*given, histories, tensors["positions"], steps)
            if owner not in self._ledgers:
                self._ledgers[owner] = Ledger(layer.slots, entries, self._bytes_each)
            if (missed := tensors.get(f"missed.{layer.group}")) is not None:
                self._ledgers[owner].miss(missed)
            rows = slice(len(histories))
            self._ledgers[owner].write(tensors["slots"][layer.group, rows], entries.at(rows))

    def _sample(
        self, step: Step, tensors: Tensors, layer: Layer, index: int, chunk: Chunk
    ) -> Sample | None:
        """Return None unless the chunk's rows and all the steps of its request were recorded."""
        prefix, first = f"{layer.name}.", chunk.rows.start - step.first_sampled_row
        own = {x.removeprefix(prefix): tensors[x] for x in tensors if x.startswith(prefix)}
        for part in ("query", "output"):
            own[part] = own[part][first : first + len(chunk.rows)]
        # Adaptive verification moves drafts between requests after the worker has chosen rows.
        if not (chunk.request and first >= 0 and 0 < len(chunk.rows) == len(own["query"])):
            return None
        table = tensors[f"table.{layer.group}"][index - step.sampled[0]]
        return Sample(layer, chunk, own, table, self._ledgers[layer.owner], self._device)

    def _observed(self, sample: Sample, tensors: Tensors) -> Observation:
        def ending(verdict: Verdict, diagnosis: Diagnosis | None = None) -> Observation:
            layer, chunk = sample.layer.name, sample.chunk
            return Observation(layer, chunk, verdict, sample, diagnosis or Diagnosis())

        if wrong := sample.wrong_address():
            if not self._worker.sees_every_write:
                return ending(_inconclusive(FROM_ELSEWHERE))
            return ending(Verdict("failed", (wrong[0],)), wrong[1])
        try:
            result, observed = sample.judge(self._queries)
        except ValueError as error:
            return ending(_inconclusive(_without_numbers(str(error))))
        if failure := self._wrong_write(sample, tensors, is_output_wrong=bool(result.failures)):
            return ending(Verdict("failed", (failure,)), Diagnosis(failure.code))
        if result.failures:
            assert observed is not None
            failure = result.failures[0]
            message = failure.message.removeprefix("in ").removeprefix("sequence 0, ")
            verdict = Verdict("failed", (replace(failure, message=message),))
            return ending(verdict, sample.diagnosis(observed, failure))
        if result.doubt:
            return ending(_inconclusive(result.doubt.reason))
        return ending(Verdict("passed", margins=result.margins))

    def _wrong_write(
        self, sample: Sample, tensors: Tensors, is_output_wrong: bool
    ) -> Failure | None:
        """A backend may store its keys in any form, such as rotated, or round ties either way.

        So a page that lacks a number fails only if the output is wrong too, or if the cache is not
        quantised and other pages of the layer have held theirs.
        """
        layer = sample.layer
        if "pages" not in sample.own:
            return None
        pages = tensors[f"pages.{layer.group}"].tolist()
        own = set(sample.table[sample.chunk.first // layer.page_size :].tolist())
        contents = zip(pages, sample.own["pages"], strict=True)
        holds = {page: sample.holds_its_numbers(page, x) for page, x in contents if page in own}
        if any(holds.values()) and layer.kv_dtype == "auto":
            self._stores_plainly.add(layer.name)
        lacking = [page for page, does in holds.items() if does is False]
        if lacking and (is_output_wrong or layer.name in self._stores_plainly):
            message = f"page {lacking[0]} lacks some of the keys or values that were written to it"
            return Failure("wrong-write", message)
        return None

    def _first_nan(self, chunks: list[Chunk], tensors: Tensors) -> Observation | None:
        is_broken = ~tensors["sums"][:, : chunks[-1].rows.stop].isfinite()
        if not is_broken.any():
            return None
        number, row = is_broken.nonzero()[0].tolist()
        chunk = next(chunk for chunk in chunks if row in chunk.rows)
        message = (
            f"token {chunk.first + row - chunk.rows.start:,} has the first NaN or infinity that "
            "was seen in any layer's attention"
        )
        verdict = Verdict("failed", (Failure("non-finite-output", message),))
        return Observation(self._worker.tracked[number], chunk, verdict)

    def _with_source_of_nan(self, nan: Observation, tensors: Tensors) -> Observation:
        """Say whether attention made the NaN, or was given it."""
        rows = slice(nan.chunk.rows.start, nan.chunk.rows.stop)
        names = {part: f"{nan.layer}.{part}" for part in ("key", "value")}
        inputs = {part: tensors[name][rows] for part, name in names.items() if name in tensors}
        inputs |= {"query": nan.sample.own["query"]} if nan.sample else {}
        broken = [part for part, x in inputs.items() if not x.float().isfinite().all()]
        if broken:
            line = f"its {broken[0]} was already not finite, so the source is before this attention"
            return nan._replace(diagnosis=Diagnosis("non-finite-input", (line,)))
        if nan.sample:
            line = "the step's queries, keys and values are all finite"
        else:
            line = "to see whether its inputs were finite, watch that --layer with --everything"
        return nan._replace(diagnosis=Diagnosis(None, (line,)))


def _inconclusive(reason: str) -> Verdict:
    return Verdict("inconclusive", reason=reason)


def _without_numbers(text: str) -> str:
    """Return a reason that many samples can share."""
    return "an input holds NaN or infinity" if "NaN" in text else text
