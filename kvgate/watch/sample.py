"""Judge one layer's work on one request in one step, against the ledger."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kvgate.core.precision import Precision
from kvgate.core.verdict import Diagnosis, Failure
from kvgate.properties.judge.judgement import Judgement
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.checks.given_call import judge_call
from kvgate.properties.ops.attention.diagnosis.output import diagnose
from kvgate.properties.ops.attention.inputs import given
from kvgate.properties.ops.attention.inputs.arguments import Call, batch_from
from kvgate.properties.ops.attention.judge.judge import Observed
from kvgate.reference import fp8
from kvgate.reference.cache import slots_of
from kvgate.watch.ledger import EVICTED, MISSED, NEVER_WRITTEN, UNKNOWN_HISTORY, Chunk, Ledger
from kvgate.watch.messages import Layer, Tensors

NOT_RECORDED = "the computing of some of a request's keys was not recorded"
NO_ROOM_FOR_KEYS = "kvgate had no room to keep all of a request's keys: raise --memory"
# Any backend may be watched, so this is the coarsest rounding that vLLM's own backends have.
_PRECISION = Precision(operands="tfloat32", fp8_cache_operands="cache")
_NUDGE = 2.0**-20  # A kernel's x / scale is off by less than this, so a tie may round either way.


@dataclass
class Sample:
    layer: Layer
    chunk: Chunk
    own: Tensors  # the layer's "query" and "output" for the chunk, and its weights
    table: Tensor
    ledger: Ledger
    device: str

    def __post_init__(self) -> None:
        size, end = self.layer.page_size, self.chunk.end
        window, chunk = self.layer.settings["window"], self.layer.settings["chunk"]
        first = self.chunk.first
        self._first_key = max(0, first - window + 1 if window else 0)
        self._first_key = max(self._first_key, first - first % chunk if chunk else 0)
        self._slots = slots_of(self.table.long(), end, size)
        self._numbers, self._entries = self.ledger.read(self._slots[self._first_key :])

    # Whether the block table leads to the request's own keys.

    @property
    def why_unknown(self) -> str | None:
        """Why the ledger lacks something that the block table leads to, if it does."""
        has_no_history = (self._numbers >= 0) & (self._entries.history == UNKNOWN_HISTORY)
        if ((self._numbers == MISSED) | has_no_history).any():
            return NOT_RECORDED
        return NO_ROOM_FOR_KEYS if (self._numbers == EVICTED).any() else None

    def wrong_address(self) -> tuple[Failure, Diagnosis] | None:
        assert self.chunk.request is not None
        histories = torch.tensor(self.chunk.request.histories[self._first_key : self.chunk.end])
        is_unwritten = self._numbers == NEVER_WRITTEN
        wrong = (is_unwritten | (self._entries.history != histories)).nonzero()[:, 0].tolist()
        if not wrong:
            return None
        key, held = self._first_key + wrong[0], self._entries.at(wrong[0])
        page, offset = divmod(int(self._slots[key]), self.layer.page_size)
        cause, what = "unwritten-key", "which this layer has never written"
        if not is_unwritten[wrong[0]]:
            cause = "foreign-key"
            what = f"which holds key {held.position:,} of another text, from step {held.step:,}"
        message = f"its block table puts key {key:,} in page {page}, offset {offset}, {what}"
        lines = [f"{len(wrong):,} keys are misplaced, up to key {self._first_key + wrong[-1]:,}"]
        return Failure("wrong-address", message), Diagnosis(cause, (*lines,) if wrong[1:] else ())

    # Whether the step's keys and values reached the cache.

    def holds_its_numbers(self, page: int, content: Tensor) -> bool | None:
        """Return whether a page has every number that the request put in it, in whatever order.

        The order inside a page is the backend's own affair. None means that it is another's page.
        """
        rows = self._slots[self._first_key :] // self.layer.page_size == page
        if not rows.any():
            return None
        wanted = sum(_counts(self._stored(part, 0.0, rows), content) for part in ("key", "value"))
        return bool((wanted <= _counts(content, content)).all())

    # Whether the output is right.

    def judge(self, queries: int | None) -> tuple[Judgement, Observed | None]:
        """Judge that many queries, or all. An output is right if any way to store keys explains it.

        Raise a ValueError if the inputs have no right answer, as when a key is NaN.
        """
        first = judge_call(self.call, self.case, queries)
        for call in self._other_readings() if first[0].failures else ():
            if not (other := judge_call(call, given.case_of(call.batch), queries))[0].failures:
                return other
        return first

    def diagnosis(self, observed: Observed, failure: Failure) -> Diagnosis:
        return diagnose(observed, self.case, failure, lambda _, key: int(self._slots[key]))

    @cached_property
    def call(self) -> Call:
        """The call that the layer should have amounted to, with a cache of the ledger's keys."""
        return self._call(self._stored("key", 0.0), self._stored("value", 0.0))

    @cached_property
    def case(self) -> Case:
        return given.case_of(self.call.batch)

    def _other_readings(self) -> Iterator[Call]:
        if self.layer.kv_dtype == "auto":
            return
        for nudge in (-_NUDGE, _NUDGE):
            yield self._call(self._stored("key", nudge), self._stored("value", nudge))
        if self.own["query"].element_size() > 1:  # A backend may read new keys before they round.
            yield self._call(self._with_exact_new_rows("key"), self._with_exact_new_rows("value"))

    def _scale(self, part: str) -> Tensor:
        return self.own[f"{part[0]}_scale"].reshape(-1, 1)

    def _stored(self, part: str, nudge: float, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the ledger's keys or values as a cache holds them."""
        numbers = getattr(self._entries, part)[rows]
        if self.layer.kv_dtype == "auto":
            return numbers
        scale = self._scale(part).double() * (1 + nudge)
        return fp8.quantize(numbers, getattr(torch, self.layer.kv_dtype), scale)

    def _with_exact_new_rows(self, part: str) -> Tensor:
        exact, new = getattr(self._entries, part), len(self.chunk.rows)
        context = fp8.dequantize(self._stored(part, 0.0, slice(-new)), self._scale(part))
        return torch.cat([context.to(exact.dtype), exact[-new:]])

    def _call(self, key: Tensor, value: Tensor) -> Call:
        """The pages before the first visible key are left out of the cache."""
        size, query = self.layer.page_size, self.own["query"]
        skipped, pages = self._first_key // size, -(-self.chunk.end // size)
        fields: dict[str, Any] = dict(self.layer.settings, query=query)
        for name, rows in (("key_cache", key), ("value_cache", value)):
            cache = rows.new_zeros((pages - skipped) * size, *rows.shape[1:])
            cache[self._first_key % size :][: len(rows)] = rows
            fields[name] = cache.unflatten(0, (-1, size))
        if key.element_size() == 1:
            fields |= {name: self.own[name] for name in ("k_scale", "v_scale")}
        if query.element_size() == 1:
            fields["q_scale"] = self.own["q_scale"]
        if "sinks" in self.own:
            fields["sinks"] = self.own["sinks"].float()
        if fields["alibi_slopes"]:
            fields["alibi_slopes"] = torch.tensor(fields["alibi_slopes"])
        fields = {n: x.to(self.device) if isinstance(x, Tensor) else x for n, x in fields.items()}
        fields["block_table"] = (torch.arange(pages) - skipped).clamp(min=0)[None]
        fields |= {"seq_lens": [self.chunk.end], "query_start_loc": [0, len(query)]}
        return Call(batch_from(self.own["output"], fields), precision=_PRECISION)


def _counts(x: Tensor, like: Tensor) -> Tensor:
    """Count how often each pattern of bits occurs, in words as wide as `like`'s, up to 16 bits."""
    word = torch.int8 if like.element_size() == 1 else torch.int16
    patterns = 2 ** (8 * word.itemsize)
    return (x.contiguous().view(word).flatten().long() % patterns).bincount(minlength=patterns)
