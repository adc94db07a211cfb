"""Turn the gate's batch into the requests of one vLLM step, in the order that vLLM gives them."""

from collections.abc import Iterable
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.engines.vllm.variants import PROMPT_ENDS, draft_tokens
from kvgate.properties.ops.attention.batch import Batch


class Request(NamedTuple):
    """The defaults describe a request that only pads a step to the size of a CUDA graph."""

    queries: int = 0
    computed: int = 0  # the number of its tokens that earlier steps cached
    encoder_tokens: int = 0
    is_prefilling: bool = False
    prefix_ranges: tuple[tuple[int, int], ...] = ()  # the first and the last position of each
    seq: int = 0  # its index in the gate's batch
    query_rows: range = range(0)  # in the gate's batch
    key_rows: range = range(0)

    @property
    def length(self) -> int:
        return self.computed + self.queries


def requests_of(batch: Batch) -> list[Request]:
    """Return the sequences that have queries, since vLLM schedules no others."""
    starts, lengths = batch.query_start_loc.tolist(), batch.seq_lens.tolist()
    encoder_starts = [0, *accumulate(lengths)]
    longest_decode = 0 if batch.variant == PROMPT_ENDS else 1 + draft_tokens(batch.variant)
    requests = []
    for seq, keys in enumerate(lengths):
        query_rows = key_rows = range(starts[seq], starts[seq + 1])
        if not query_rows:
            continue
        queries = len(query_rows)
        computed, encoder_tokens = keys - queries, 0
        if batch.attn_type == "encoder_decoder":  # the keys arrive in a request's first step
            computed, encoder_tokens = (1 if batch.key is None else 0), keys
            key_rows = range(encoder_starts[seq], encoder_starts[seq + 1])
        given = [] if batch.prefix_ranges is None else batch.prefix_ranges[seq].tolist()
        ranges = tuple((start, end - 1) for start, end in given if end > start)
        in_an_image = any(last >= computed for _, last in ranges)
        is_prefilling = computed <= 0 or queries > longest_decode or in_an_image
        requests.append(
            Request(
                queries, computed, encoder_tokens, is_prefilling, ranges, seq, query_rows, key_rows
            )
        )
    return requests


def shortest_first(requests: list[Request], drafts: int) -> list[Request]:
    """Return the order of vLLM 0.35's model runner, which is the same for every backend.

    Requests that verify drafts lead. Then come the decodes, and then ever longer prefills.
    """

    def sort_key(request: Request) -> tuple[bool, bool, int]:
        has_drafts = request.queries > 1 and not request.is_prefilling
        return not has_drafts, request.queries != 1 + drafts, request.queries

    return sorted(requests, key=sort_key)


def decodes_first(requests: list[Request], threshold: int | None) -> list[Request]:
    """Return the order of the older model runner, which sorts only for a builder that asks.

    Requests of at most `threshold` queries lead, and those without a context come last.
    """
    if threshold is None:
        return requests
    return sorted(requests, key=lambda each: (each.queries > threshold, each.computed <= 0))


def row_indices(rows: Iterable[range], device: torch.device) -> Tensor:
    return torch.tensor(list(chain(*rows)), dtype=torch.int64, device=device)
