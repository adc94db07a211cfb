"""Turn the gate's batch into the `ScheduleBatch` that SGLang's scheduler would prepare."""

from array import array
from typing import Any, NamedTuple

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.sampling.sampling_params import SamplingParams
from torch import Tensor

from kvgate.engines.sglang.pools import PoolSizes
from kvgate.engines.sglang.runner import Runner
from kvgate.properties.ops.attention.batch import Batch


class Request(NamedTuple):
    queries: int
    prefix: int  # the number of decoder tokens that earlier steps cached
    encoder_tokens: int
    pages: Tensor  # its row of the block table

    @property
    def length(self) -> int:
        return self.prefix + self.queries


def requests_of(batch: Batch) -> list[Request]:
    """Return the sequences that have queries, since SGLang schedules no others."""
    requests, free_page = [], 1
    lengths = zip(batch.query_start_loc.diff().tolist(), batch.seq_lens.tolist(), strict=True)
    for seq, (queries, keys) in enumerate(lengths):
        if queries == 0:
            continue
        if batch.attn_type == "encoder_only":  # SGLang caches an encoder's keys too
            pages = torch.arange(free_page, free_page + keys, device=batch.query.device)
            requests.append(Request(queries, 0, 0, pages))
            free_page += keys
        elif batch.attn_type == "encoder_decoder":
            earlier = 0 if batch.key is not None else 3  # cross-attention must not depend on it
            requests.append(Request(queries, earlier, keys, batch.block_table[seq]))
        else:
            requests.append(Request(queries, keys - queries, 0, batch.block_table[seq]))
    return requests


def pool_sizes_for(batch: Batch, requests: list[Request], page_size: int) -> PoolSizes:
    longest = max(request.encoder_tokens + request.length for request in requests)
    columns = max(-(-longest // page_size), *(len(request.pages) for request in requests))
    if batch.attn_type == "encoder_only":
        return PoolSizes(1 + batch.num_actual_tokens, len(requests), columns)
    padding = len(batch.query) - batch.num_actual_tokens  # in a CUDA graph, each row is a request
    return PoolSizes(len(batch.key_cache), len(requests) + padding, columns)


def is_decode(requests: list[Request]) -> bool:
    """Return whether every request decodes. A prompt of one token is still a prefill."""
    return all(request.queries == 1 and request.prefix > 0 for request in requests)


def schedule(runner: Runner, batch: Batch, requests: list[Request]) -> Any:
    """Fill the runner's table from requests to slots, and let SGLang make the `ForwardBatch`."""
    # Row 0 is for padding. The others are handed out in no particular order.
    rows = [runner.sizes.requests - index for index in range(len(requests))]
    table = runner.req_to_token_pool.req_to_token
    for row, request in zip(rows, requests, strict=True):
        _fill_row(runner, row, request)

    new_slots = [
        table[row, request.encoder_tokens :][request.prefix : request.length].long()
        for row, request in zip(rows, requests, strict=True)
    ]
    slots, lengths = torch.cat(new_slots), [request.length for request in requests]
    if batch.attn_type == "decoder" and not batch.shares_cache:
        # A row that must not be written goes to the reserved slot, as SGLang's padding does.
        slots[batch.slot_mapping[: len(slots)] < 0] = 0
    scheduled = ScheduleBatch(
        reqs=[_req(row, request) for row, request in zip(rows, requests, strict=True)],
        forward_mode=ForwardMode.DECODE if is_decode(requests) else ForwardMode.EXTEND,
        input_ids=torch.zeros_like(slots),
        req_pool_indices=runner.tensor(rows),
        req_pool_indices_cpu=torch.tensor(rows),
        seq_lens=runner.tensor(lengths),
        seq_lens_cpu=torch.tensor(lengths),
        orig_seq_lens=runner.tensor(lengths, torch.int32),
        out_cache_loc=slots,
        extend_lens=[request.queries for request in requests],
        prefix_lens=[request.prefix for request in requests],
        extend_num_tokens=len(slots),
        spec_algorithm=runner.spec_algorithm,
    )
    if batch.attn_type == "encoder_decoder":
        _describe_encoder(scheduled, runner, batch, requests)
    return ForwardBatch.init_new(scheduled, runner, return_hidden_states_before_norm=False)


def _req(row: int, request: Request) -> Any:
    return Req(str(row), "", array("q", [0] * request.length), SamplingParams())


def _fill_row(runner: Runner, row: int, request: Request) -> None:
    """Write a request's slots in its row. The block table's spare columns are written too."""
    table, size = runner.req_to_token_pool.req_to_token, runner.page_size
    offsets = torch.arange(size, device=runner.device)
    slots = (request.pages.long()[:, None] * size + offsets).flatten()
    if runner.is_hybrid_swa:
        # The row names slots of the full layers' pool. A second table maps them to the window's.
        first = size + (row - 1) * table.shape[1]
        full_slots = torch.arange(first, first + len(slots), device=runner.device)
        runner.token_to_kv_pool_allocator.full_to_swa_index_mapping[full_slots] = slots
        slots = full_slots
    table[row, : len(slots)] = slots
    if runner.config.attn_type == "encoder_decoder":
        # The decoder's own tokens follow the encoder's. This layer has nothing in their slots.
        table[row, request.encoder_tokens :][: request.length] = 0


def _describe_encoder(
    scheduled: Any, runner: Runner, batch: Batch, requests: list[Request]
) -> None:
    lengths = [request.encoder_tokens for request in requests]
    cached = batch.key is None
    scheduled.encoder_lens = runner.tensor(lengths)
    scheduled.encoder_lens_cpu = lengths
    scheduled.encoder_cached = [cached or length == 0 for length in lengths]
    written = 0 if cached else sum(lengths)
    scheduled.encoder_out_cache_loc = batch.slot_mapping[:written].clamp(min=0)
