"""Faults in vLLM 0.35's scheduler, block manager and model runner, as edits of its source."""

from pathlib import Path
from typing import NamedTuple


class Fault(NamedTuple):
    path: Path
    old: str
    new: str


CORE, RUNNER = Path("vllm/v1/core"), Path("vllm/v1/worker/gpu")

# These were written together with the search.
KNOWN = {
    "hash_forgets_its_parent": Fault(
        CORE / "kv_cache_utils.py",
        "hash_function((parent_block_hash, curr_block_token_ids_tuple, extra_keys))",
        "hash_function((curr_block_token_ids_tuple, extra_keys))",
    ),
    "evicted_page_keeps_its_hash": Fault(
        CORE / "block_pool.py",
        "evicted_hashes = self._remove_cached_block_hashes(block)\n        if not evicted_hashes:",
        "evicted_hashes = []\n        if not evicted_hashes:",
    ),
    "window_frees_a_page_early": Fault(
        CORE / "single_type_kv_cache_manager.py",
        "max(0, num_computed_tokens - self.num_retained_tokens)",
        "max(0, num_computed_tokens - self.num_retained_tokens + 1)",
    ),
    "preempted_request_skips_its_prompt": Fault(
        CORE / "sched/scheduler.py",
        "RequestStatus.PREEMPTED\n        request.num_computed_tokens = 0",
        "RequestStatus.PREEMPTED",
    ),
    "padding_gets_the_first_tokens_slot": Fault(
        RUNNER / "model_runner.py",
        "        return block_tables, slot_mappings\n\n    def prepare_dummy_attn",
        "        slot_mappings[:, input_batch.num_tokens :] = slot_mappings[:, :1]\n"
        "        return block_tables, slot_mappings\n\n    def prepare_dummy_attn",
    ),
    "new_request_keeps_the_old_pages_of_its_row": Fault(
        RUNNER / "model_runner.py",
        "req_index, new_req_data.block_ids, overwrite=True",
        "req_index, new_req_data.block_ids, overwrite=False",
    ),
}

# Another model wrote these after the search was finished, without seeing kvgate.
BLIND = {
    "session_keeps_hash_of_discarded_token": Fault(
        CORE / "sched/scheduler.py",
        "del session.block_hashes[keep_end // self.hash_block_size :]",
        "del session.block_hashes[(keep_end + 1) // self.hash_block_size :]",
    ),
    "session_delivers_in_flight_token_after_stop": Fault(
        CORE / "sched/scheduler.py",
        "        request.drop_stale_output = True\n"
        "        request.num_stale_output_tokens = request.num_in_flight_tokens\n",
        "        request.num_stale_output_tokens = request.num_in_flight_tokens\n",
    ),
    "request_at_max_model_len_never_finishes": Fault(
        CORE / "sched/utils.py",
        "request.num_tokens >= max_model_len",
        "request.num_tokens > max_model_len",
    ),
    "evicted_duplicate_block_stays_in_prefix_cache": Fault(
        CORE / "block_pool.py",
        "            self._cache[key] = next(iter(dup_ids))\n            if len(dup_ids) == 1:\n",
        "            if len(dup_ids) == 1:\n"
        "                self._cache[key] = next(iter(dup_ids))\n",
    ),
    "sliding_window_hit_counts_blocks_across_gaps": Fault(
        CORE / "single_type_kv_cache_manager.py",
        "                    match_found = True\n"
        "                    break\n"
        "            else:\n"
        "                num_contiguous_blocks = 0\n",
        "                    match_found = True\n                    break\n",
    ),
    "hybrid_hit_not_rechecked_with_three_attention_kinds": Fault(
        CORE / "kv_cache_coordinator.py",
        "is_simple_hybrid = len(self.attention_groups) == 2 and",
        "is_simple_hybrid = len(self.attention_groups) >= 2 and",
    ),
    "window_blocks_freed_on_unverified_drafts": Fault(
        CORE / "kv_cache_manager.py",
        "max(0, total_computed_tokens - request.num_in_flight_tokens),",
        "total_computed_tokens,",
    ),
    "gather_nulls_block_of_oldest_window_key": Fault(
        RUNNER / "block_table.py",
        "tl.maximum(first_pos - reach, 0) // block_size",
        "tl.maximum(first_pos - reach + 1, 0) // block_size",
    ),
    "padded_prompt_tail_overwritten_by_stale_sample": Fault(
        RUNNER / "input_batch.py",
        "if NUM_NEW_SAMPLED_TOKENS > 0 and first_logit_seq_pos >= prefill_len:",
        "if NUM_NEW_SAMPLED_TOKENS > 0:",
    ),
    "resumed_request_replays_outputs_from_stale_input_ids": Fault(
        RUNNER / "model_runner.py",
        "        is_prefilling_np = num_computed_prefill_tokens_np < prefill_len_np\n",
        "        prompt_len_np = self.req_states.prompt_len.np[idx_mapping_np]\n"
        "        is_prefilling_np = num_computed_prefill_tokens_np < prompt_len_np\n",
    ),
}
FAULTS = KNOWN | BLIND
