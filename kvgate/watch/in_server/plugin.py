"""The entry point that vLLM loads in each of its processes."""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import msgspec

from kvgate.watch.in_server.guard import Guard
from kvgate.watch.in_server.layers import ARGUMENTS, why_not_watchable
from kvgate.watch.in_server.recorder import Recorder
from kvgate.watch.messages import ORDERS_VARIABLE, Orders


def register() -> None:
    """Arrange for every worker in this process to be recorded."""
    if ORDERS_VARIABLE not in os.environ:  # A launcher such as Ray passes on only some variables.
        return
    orders = msgspec.json.decode(os.environ[ORDERS_VARIABLE], type=Orders)
    Guard(orders).run(_follow_workers, orders)


def _follow_workers(orders: Orders) -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def attach(result: None, wrapper: Any) -> None:
        guard = Guard(orders)
        guard.run(_attach, wrapper.worker, orders, guard)

    _after(WorkerWrapperBase, "init_device", attach)


def _attach(worker: Any, orders: Orders, guard: Guard) -> None:
    """Tap the layers before any graph is captured, and record once the warm-up is over."""
    from vllm.model_executor.layers.attention import Attention

    runner = worker.model_runner
    if reason := why_not_watchable(runner):
        guard.give_up(reason)
        return
    recorder, signature = Recorder(worker, orders, guard), inspect.signature(Attention.__init__)

    def keep_arguments(result: None, layer: Any, *args: Any, **kwargs: Any) -> None:
        # The layer itself is left out, so that it can be freed with its cache.
        ARGUMENTS[layer] = signature.bind(None, *args, **kwargs).arguments

    def start(*_: Any) -> None:
        recorder.start()
        _after(runner, "prepare_attn", guard.around(recorder.note_batch))
        _after(runner, "execute_model", guard.around(recorder.end_step))

    _after(Attention, "__init__", guard.around(keep_arguments))
    _after(worker, "load_model", guard.around(lambda *_, **__: recorder.tap_layers()))
    _after(worker, "compile_or_warm_up_model", guard.around(start))


def _after(owner: Any, method: str, follow: Callable[..., None]) -> None:
    """After each call of a method, call `follow` with its result and then its arguments."""
    original = getattr(owner, method)

    @wraps(original)
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        follow(result, *args, **kwargs)
        return result

    setattr(owner, method, followed)
