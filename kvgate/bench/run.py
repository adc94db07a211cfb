"""Run the workloads on one GPU, every kernel in the same process."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial

import torch

from kvgate.adapters import registry
from kvgate.adapters.loading import load
from kvgate.bench import contenders, timing, verify, workloads
from kvgate.core.errors import CannotRun, located
from kvgate.core.timings import Benchmark, Time, Workload
from kvgate.kernels import flash, merge
from kvgate.properties.operations import named, why_not
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case
from kvgate.runner.workers.pool import default_workers

_SPARSE_PEERS = ("flashmla-sparse", "vllm-sparse-mla", "sglang-sparse-mla")
_TRITON_PEERS = ("vllm-triton", "vllm-mla", "vllm-sparse-mla")
PEERS = ("vllm-triton", "fa3", "vllm-mla", "flashmla", *_SPARSE_PEERS)


def run(
    target: str,
    source: str | None,
    cases: dict[str, Case],
    report: Callable[[str], None],
    peers: Iterable[str] = PEERS,
) -> Benchmark:
    torch.set_grad_enabled(False)
    peers = {target, *peers}
    tested = load(target, registry.source_for(target, source))
    needed = {peer for name, case in cases.items() for peer in _peers_for(name, case)}
    loaded, missing = {}, {}
    for peer in (peer for peer in PEERS if peer in needed & peers):
        try:
            loaded[peer] = tested if peer == target else load(peer, source)
        except CannotRun as error:
            missing[peer] = str(error)
    limits, rows = timing.limits(), []
    for name, case in cases.items():
        report(name)
        batch = workloads.build(case, "cuda")
        moved, operations = workloads.least_work(case)
        if name in workloads.WRITES:
            floor = moved / limits.copy
            timer = partial(_time_write, case.property)
        else:
            floor = max(moved / limits.read, operations / limits.matmul)
            check = verify.AttentionCheck(case, batch)
            timer = partial(_time_attention, check=check, host=name in workloads.DEFAULT)
        own = _own_sparse_backend(target, case) or tested
        backends = {target: own} if target not in PEERS and _takes(own, case) else {}
        for peer in _peers_for(name, case):
            if peer in loaded and not why_not(loaded[peer], case.property):
                backends[peer] = loaded[peer]
        times = {}
        for who, backend in backends.items():
            try:
                times[who] = timer(backend, batch)
            except (RuntimeError, CannotRun) as error:  # such as a shape that it was not built for
                if who == target:
                    raise
                missing[f"{who} on {name}"] = located(error)
        in_means = name not in workloads.EXTRA | workloads.WRITES
        rows.append(Workload(name, in_means, 1e6 * floor, times))
    return Benchmark(
        target=target,
        device=torch.cuda.get_device_name(),
        limits={"read": limits.read, "copy": limits.copy, "matmul": limits.matmul},
        workloads=rows,
        missing=missing,
    )


def _peers_for(name: str, case: Case) -> list[str]:
    """Return the peers to time. Some take shapes that their adapters do not declare."""
    if case.topk:
        return [*_SPARSE_PEERS]
    if name.startswith(("tuned/", "held-out/")):
        return ["fa3"]
    if not case.latent:
        return ["vllm-triton", "fa3"]
    takes = {
        "fa3": not case.fp8,
        "vllm-mla": case.max_query_len == 1 and not case.fp8_query,
        "flashmla": case.page_size == 64 and case.fp8 == case.fp8_query,
    }
    return [peer for peer in takes if takes[peer]]


def _own_sparse_backend(target: str, case: Case) -> Backend | None:
    """Return the `triton-sparse` backend if it must stand in for `triton` on this case."""
    return load("triton-sparse") if target == "triton" and case.topk else None


def _takes(backend: Backend, case: Case) -> bool:
    if why_not(backend, case.property):
        return False
    c = backend.capabilities
    if c.layout != "nhd" or (c.reads_new_kv and case.quantized):
        return False
    return not (c.reasons_against(case) or backend.unsupported(case))


def _time_attention(
    backend: Backend, batch: Batch, check: verify.AttentionCheck, host: bool
) -> Time:
    """Return the time of the fastest setting whose output is right, or else of the slowest."""
    settings = contenders.settings(backend, batch)
    timed = [(timing.measure(setting.run), setting) for setting in settings]
    for (taken, noise), setting in sorted(timed, key=lambda each: each[0]):
        batch.output.fill_(torch.nan)
        setting.fill(batch.output)
        time = Time(
            taken, setting.name, check.problem(setting.precision), check.error(), noise=noise
        )
        if time.wrong is None:
            time.planning = timing.microseconds(setting.plan) if setting.plan else None
            time.host = timing.host_microseconds(setting.eager) if host and setting.eager else None
            break
    return time


def _time_write(name: str, backend: Backend, batch: Batch) -> Time:
    taken, noise = timing.measure(partial(getattr(backend, named(name).method), batch))
    return Time(taken, "", verify.write_problem(name, backend, batch), noise=noise)


def compile_ahead(cases: dict[str, Case], source: str | None, peers: Iterable[str]) -> None:
    """Compile the Triton kernels in parallel. Errors are left for the timed run to report."""
    jobs: dict[tuple[str, object], list[Case]] = {}
    for name, case in cases.items():
        if case.property == "accuracy":
            others = set(_peers_for(name, case)).intersection(peers, _TRITON_PEERS)
            for who in ("triton", *others):
                jobs.setdefault((who, case.layer), []).append(case)
    if (workers := min(len(jobs), default_workers())) > 2:
        _hash_kernels()
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            wait([pool.submit(_run_once, who, source, some) for (who, _), some in jobs.items()])


def _hash_kernels() -> list[str]:
    """Hash the kernels in a fixed order, because Triton's cache keys depend on that order."""
    from kvgate.kernels.hopper import latent, narrow, prefill

    hopper = prefill.attend_hopper, latent.attend_latent, narrow.attend_narrow
    return [kernel.cache_key for kernel in (flash.attend, merge.merge, *hopper)]


def _run_once(who: str, source: str | None, cases: list[Case]) -> None:
    _hash_kernels()
    for case in cases:
        backend = _own_sparse_backend(who, case) or load(who, registry.source_for(who, source))
        for setting in contenders.settings(backend, workloads.build(case, "cuda")):
            setting.run()
        torch.cuda.empty_cache()
