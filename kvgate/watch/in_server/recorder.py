"""Record the steps of one of vLLM's workers."""

import random
import time
from typing import Any

import torch
from torch import Tensor

from kvgate.watch import messages
from kvgate.watch.in_server import layers
from kvgate.watch.in_server.guard import Guard
from kvgate.watch.in_server.pacing import Pacer
from kvgate.watch.in_server.sender import Sender
from kvgate.watch.in_server.taps import Taps


class Recorder:
    """Nothing here waits for the device, or changes a tensor of the server's."""

    def __init__(self, worker: Any, orders: messages.Orders, guard: Guard) -> None:
        self._worker, self._runner = worker, worker.model_runner
        self._orders, self._guard = orders, guard
        self._pacer = None if orders.budget is None else Pacer(orders.budget)
        self._random = random.Random()  # The server's own generator is left as it is.
        self._steps, self._batch = 0, None
        self._ended: list[str] = []  # since the last step
        self._followed: set[str] = set()  # the requests all of whose steps were recorded

    def tap_layers(self) -> None:
        self._layers: dict[str, Any] = {}
        self._left_out: dict[str, list[str]] = {}
        for name, layer in layers.stateful_layers(self._runner).items():
            reason = layers.why_not_judged(name, layer, self._runner)
            if not reason and layer.kv_sharing_target_layer_name not in (None, *self._layers):
                reason = "they read the cache of a layer that cannot be judged"
            if reason:
                self._left_out.setdefault(reason, []).append(name)
            else:
                self._layers[name] = layer
        self._chosen = layers.chosen(self._layers, self._orders.layers, self._pacer is None)
        self._owners = {layers.owner_of(name, self._layers) for name in self._chosen}
        runner = self._runner
        self._taps = Taps(self._layers, runner.max_num_tokens, runner.device, self._guard)
        for name, layer in self._layers.items():
            parts = ["query", "output"] if name in self._chosen else []
            parts += ["key", "value"] if name in self._owners else []
            self._taps.install(name, layer, parts)

    def start(self) -> None:
        import vllm
        from vllm.platforms import current_platform

        runner, config = self._runner, self._runner.vllm_config
        parallel = config.parallel_config
        self._judged = [layers.described(name, self._layers, runner) for name in self._chosen]
        self._groups = {layer.group: layer for layer in self._judged}  # one layer of each
        # The last entry takes the slot -1, to which nothing is written.
        self._missed = {
            group: torch.zeros(layer.slots + 1, dtype=torch.bool, device=runner.device)
            for group, layer in self._groups.items()
        }
        self._has_missed = False
        greeting = messages.Greeting(
            model=config.model_config.model,
            version=vllm.__version__,
            device=current_platform.get_device_name(),
            rank=parallel.data_parallel_rank * parallel.world_size + self._worker.rank,
            workers=parallel.data_parallel_size * parallel.world_size,
            layers=self._judged,
            tracked=list(self._layers),
            left_out=self._left_out,
            # A later stage of a pipeline need not be told the tokens that were generated.
            sees_every_write=config.kv_transfer_config is None and runner.is_first_pp_rank,
        )
        step_bytes = sum(x.nbytes for x in self._taps.buffers.values())
        self._sender = Sender(self._orders, runner.device, self._guard, step_bytes)
        self._sender.add(greeting, {})

    def note_batch(self, prepared: tuple[Any, Tensor], batch: Any) -> None:
        self._batch, (self._tables, self._slots) = batch, prepared
        is_of_use = bool(self._followed or batch.is_prefilling_np.any())
        self._is_recorded = self._pacer is None or (
            is_of_use and self._pacer.may_record(self._sender.backlog)
        )
        self._taps.begin_step(self._is_recorded)

    @torch.inference_mode()
    def end_step(self, result: Any, scheduled: Any, *_: Any, **__: Any) -> None:
        began, copied = time.thread_time(), 0
        batch, self._batch = self._batch, None
        self._ended += [*scheduled.finished_req_ids, *(scheduled.preempted_req_ids or ())]
        for _source, block in getattr(scheduled, "kv_cache_block_copies", None) or ():
            self._miss_block(block)
        if batch is None:  # The model did not run, or it ran on dummy inputs.
            return
        self._steps += 1
        self._followed.difference_update(self._ended)
        self._taps.end_step()
        if self._is_recorded:
            copied = self._record(batch, scheduled)
        else:
            self._miss_step(batch)
        self._ended = []
        if self._pacer is None:
            self._sender.wait()
        elif self._is_recorded:
            self._pacer.charge(time.thread_time() - began + self._taps.seconds, copied)

    def _miss_block(self, block: int) -> None:
        for group, missed in self._missed.items():
            size = self._runner.block_tables.block_sizes[group]
            missed[block * size : (block + 1) * size] = True
        self._has_missed = True

    def _miss_step(self, batch: Any) -> None:
        for group, missed in self._missed.items():
            slots = self._slots[group, : batch.num_tokens]
            missed.index_fill_(0, slots.clamp(-1, len(missed) - 1), True)
        self._has_missed = True
        self._followed.clear()

    def _record(self, batch: Any, scheduled: Any) -> int:
        """Queue a step's record, and return its bytes."""
        prompts = self._prompts(scheduled)
        self._followed.update(prompts)
        rows, sampled = batch.num_tokens, self._sampled(batch)
        step = messages.Step(
            number=self._steps,
            requests=list(batch.req_ids),
            prompts=prompts,
            ended=self._ended,
            sampled=(sampled.start, sampled.stop),
            first_sampled_row=int(batch.query_start_loc_np[sampled.start]),
            is_graph=self._taps.were_in_a_graph(batch.num_tokens_after_padding),
        )
        tensors = {
            "starts": batch.query_start_loc[: batch.num_reqs + 1],
            "tokens": batch.input_ids[:rows],
            "positions": batch.positions[:rows],
            "slots": self._slots[:, :rows],
            "sums": self._taps.sums[:, :rows],
        }
        for name in (f"{owner}.{part}" for owner in self._owners for part in ("key", "value")):
            tensors[name] = self._taps.buffers[name][:rows]
        if sampled:
            tensors |= self._sample(batch, sampled)
        if self._has_missed:
            for group, missed in self._missed.items():
                tensors[f"missed.{group}"] = missed[:-1].clone()
                missed.zero_()
            self._has_missed = False
        return self._sender.add(step, tensors)

    def _prompts(self, scheduled: Any) -> dict[str, list[int]]:
        """A request is left out if the tokens of its images see each other both ways."""
        is_both_ways = self._runner.vllm_config.model_config.is_mm_prefix_lm
        return {
            request.req_id: list(request.prefill_token_ids)
            for request in scheduled.scheduled_new_reqs
            if not (is_both_ways and request.mm_features)
        }

    def _sampled(self, batch: Any) -> range:
        """Return the requests to judge. A prefill is chosen in proportion to its tokens."""
        if self._pacer is None:
            return range(batch.num_reqs)
        if not self._pacer.may_sample(bool(batch.is_prefilling_np.any()), self._sender.backlog):
            return range(0)
        if not (indices := [n for n, name in enumerate(batch.req_ids) if name in self._followed]):
            return range(0)
        (index,) = self._random.choices(indices, batch.num_scheduled_tokens[indices].tolist())
        return range(index, index + 1)

    def _sample(self, batch: Any, sampled: range) -> messages.Tensors:
        starts, tensors = batch.query_start_loc_np, {}
        rows = slice(int(starts[sampled.start]), int(starts[sampled.stop]))
        ends = batch.seq_lens_cpu_upper_bound.tolist()
        for group, layer in self._groups.items():
            table, size, written = self._tables[group], layer.page_size, []
            for index in sampled:
                first = ends[index] - int(batch.num_scheduled_tokens[index])
                written.append(table[index, first // size : -(-ends[index] // size)])
            columns = -(-max(ends[index] for index in sampled) // size)
            tensors[f"table.{group}"] = table[sampled.start : sampled.stop, :columns]
            tensors[f"pages.{group}"] = torch.cat(written).clamp(0, layer.slots // size - 1)
        for layer in self._judged:
            own = self._layers[layer.name]
            parts = {x: self._taps.buffers[f"{layer.name}.{x}"][rows] for x in ("query", "output")}
            parts |= layers.weights_of(own)
            counts_pages = len(own.kv_cache) * layer.page_size == layer.slots
            if layer.owner == layer.name and isinstance(own.kv_cache, Tensor) and counts_pages:
                parts["pages"] = own.kv_cache.index_select(0, tensors[f"pages.{layer.group}"])
            tensors |= {f"{layer.name}.{part}": x for part, x in parts.items()}
        return tensors
