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
    "new_request_keeps_the_old_pages_of_its_row": Fault(
        RUNNER / "model_runner.py",
        "req_index, new_req_data.block_ids, overwrite=True",
        "req_index, new_req_data.block_ids, overwrite=False",
    ),
}
FAULTS = KNOWN
