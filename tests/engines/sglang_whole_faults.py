"""Faults in SGLang 1.0's scheduler, radix cache and allocator, as edits of its source."""

from pathlib import Path

from tests.engines.whole_faults import Fault

MANAGERS, CACHE = Path("sglang/srt/managers"), Path("sglang/srt/mem_cache")
_BACKEND = Path("sglang/srt/layers/attention/triton_backend.py")

# These edits mend the three bugs that the search finds in stock SGLang.
REPAIRS = (
    Fault(
        _BACKEND,
        "self._window_lengths(model_runner)\n",
        "{k: n + 1 for k, n in self._window_lengths(model_runner).items()}\n",
    ),
    Fault(_BACKEND, "k = k_buffer[cache_loc]\n", "k = k_buffer[cache_loc].to(q.dtype)\n"),
    Fault(_BACKEND, "v = v_buffer[cache_loc]\n", "v = v_buffer[cache_loc].to(q.dtype)\n"),
    Fault(
        MANAGERS / "req.py",
        "            self.finished_reason = self.to_finish\n",
        "            self.finished_reason = self.to_finish\n"
        "            limit = self.sampling_params.max_new_tokens\n"
        "            self.finished_len = min(len(self.output_ids), limit)\n",
    ),
)

# These were written after the target was finished.
FAULTS = {
    "request_keeps_its_freed_copy_of_a_prefix": Fault(
        CACHE / "unified_radix_cache.py",
        "            new_indices[req.kv.cache_protected_len :],\n",
        "            values[req.kv.cache_protected_len :],\n",
    ),
    "radix_key_forgets_its_salt": Fault(
        CACHE / "radix_cache.py", "self.cache_salt = cache_salt or None", "self.cache_salt = None"
    ),
    "decode_frees_its_window_too_soon": Fault(
        MANAGERS / "schedule_batch.py",
        "req, req.seqlen - 1, eviction",
        "req, req.seqlen + 1, eviction",
    ),
    "filtered_batch_keeps_the_first_lengths": Fault(
        MANAGERS / "schedule_batch.py",
        "self.seq_lens = self.seq_lens[keep_indices_device]",
        "self.seq_lens = self.seq_lens[: len(keep_indices)]",
    ),
    "decodes_take_one_page_off_the_free_list": Fault(
        CACHE / "allocator/paged.py",
        "a.free_pages = a.free_pages[num_new_pages:]",
        "a.free_pages = a.free_pages[min(num_new_pages, 1) :]",
    ),
}
