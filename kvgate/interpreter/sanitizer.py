"""Stop a load or store that leaves its tensor, or that races with another program.

Every pointer carries the argument that it was derived from, so an access is out of bounds even
when it would land in some other tensor.

Two stores to one element are not stopped, because sound kernels make them: vLLM's tiles overlap by
a row when the GQA ratio is not a power of two. They are noted in `conflicts`, and the case is run
again with the other store winning. It is a race if that changes the verdict.
"""

import ctypes
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock

from kvgate.core import errors
from kvgate.core.memory import GUARDED, reserve


class Origin(NamedTuple):
    name: str
    start: int  # the argument's own address
    low: int  # the bytes that it may reach
    high: int


@dataclass
class _Launch:
    origins: list[Origin] = field(default_factory=list)
    # For each buffer and element width: the number of the last store to each element, or 0.
    shadows: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)
    stores: list[tuple[Any, str]] = field(default_factory=lambda: [(None, "")])
    own_stores_from: int = 1
    synchronised: bool = False  # the program used an atomic, so it may have waited for the others


_launch = _Launch()
conflicts: list[errors.Violation] = []  # holds only the first conflict; the reader clears it
_first_store_wins = False


@contextmanager
def first_store_wins() -> Iterator[None]:
    global _first_store_wins
    _first_store_wins = True
    try:
        yield
    finally:
        _first_store_wins = False


def begin_launch() -> None:
    global _launch
    _launch = _Launch()


def begin_program() -> None:
    _launch.own_stores_from, _launch.synchronised = len(_launch.stores), False


def tag(name: str, argument: Any, converted: Any) -> None:
    """Mark a pointer or a descriptor with the tensor that it was made from."""
    tensor = argument if isinstance(argument, torch.Tensor) else getattr(argument, "base", None)
    if not isinstance(tensor, torch.Tensor):
        return
    storage, start = tensor.untyped_storage(), tensor.data_ptr()
    low = storage.data_ptr()
    low, high = (
        GUARDED.get(low, (low, low + storage.nbytes())) if tensor.numel() else (start, start)
    )
    _launch.origins.append(Origin(name, start, low, high))
    getattr(converted.handle, "base", converted.handle).attr["origin"] = _launch.origins[-1]


def _live(mask: Any) -> np.ndarray:
    return np.asarray(mask.data if isinstance(mask, stock.TensorHandle) else mask, dtype=bool)


def _addresses(pointers: Any, mask: Any) -> np.ndarray:
    addresses: np.ndarray = pointers.data.view(np.int64)
    if mask is True or np.count_nonzero(live := _live(mask)) == live.size:
        return addresses.ravel()
    return addresses[np.broadcast_to(live, addresses.shape)]


def _in_bounds(verb: str, pointers: Any, addresses: np.ndarray) -> tuple[Origin | None, int]:
    width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    if not addresses.size:
        return None, width
    if addresses.size == 1:
        first = last = addresses.item()
    else:
        first, last = int(addresses.min()), int(addresses.max())
    origin = pointers.attr.get("origin")
    if origin is None:  # a pointer made from an integer must stay in the tensor where it starts
        origin = next((o for o in _launch.origins if o.low <= first < o.high), None)
    if origin is not None and (first < origin.low or last + width > origin.high):
        stray = first if first < origin.low else last
        raise errors.Violation(
            "out-of-bounds",
            f"program {stock.interpreter_builder.grid_idx} {verb} element "
            f"{(stray - origin.start) // width:,} of `{origin.name}`, which ends at "
            f"{(origin.high - origin.start) // width:,}",
            errors.caller(),
        )
    return origin, width


def _race(verb: str, origin: Origin, address: int, width: int, what: str) -> errors.Violation:
    return errors.Violation(
        "race",
        f"program {stock.interpreter_builder.grid_idx} {verb} element "
        f"{(address - origin.start) // width:,} of `{origin.name}`, {what}",
        errors.caller(),
    )


def _unordered(earlier: np.ndarray) -> np.ndarray:
    """Return which of these stores were made by other programs, with nothing to order them."""
    return (earlier > 0) & (earlier < _launch.own_stores_from) & (not _launch.synchronised)


def _check_load(pointers: Any, mask: Any) -> None:
    addresses = _addresses(pointers, mask)
    origin, width = _in_bounds("reads", pointers, addresses)
    if origin is None or (shadow := _launch.shadows.get((origin.low, width))) is None:
        return
    earlier = shadow[(addresses - origin.low) // width]
    if (races := _unordered(earlier)).any():
        lane = int(races.argmax())
        program, line = _launch.stores[earlier[lane]]
        what = f"which program {program} writes at {line} with nothing to order them"
        raise _race("reads", origin, addresses[lane], width, what)


def _check_store(pointers: Any, values: Any, mask: Any) -> Any:
    """Check a store and note any conflict. Return the mask with which to make the store."""
    addresses = _addresses(pointers, mask)
    origin, width = _in_bounds("writes", pointers, addresses)
    if origin is None:
        return mask
    elements = (origin.high - origin.low) // width
    if (origin.low, width) not in _launch.shadows:
        # Shared memory does not count against the allowance of a case with a huge pool.
        pages = reserve(4 * elements, mmap.MAP_SHARED)
        _launch.shadows[origin.low, width] = np.frombuffer(pages, np.int32)
    shadow, index = _launch.shadows[origin.low, width], (addresses - origin.low) // width
    data, live = np.broadcast_arrays(values.data, _live(mask))
    new = data[live].view(f"u{width}") if data.itemsize == width else data[live].astype(f"u{width}")
    memory = memoryview((ctypes.c_char * (elements * width)).from_address(origin.low))

    earlier = shadow[index]
    overwrites = _unordered(earlier) & (np.frombuffer(memory, new.dtype)[index] != new)
    shadow[index[::-1]] = np.arange(len(index))[::-1]  # each element's first lane in this store
    clashes = overwrites | (new[shadow[index]] != new)
    shadow[index] = len(_launch.stores)
    _launch.stores.append((stock.interpreter_builder.grid_idx, errors.caller()))
    if not clashes.any():
        return mask
    if not conflicts:
        lane = int(clashes.argmax())
        program, line = _launch.stores[earlier[lane]]
        who = f"program {program}, at {line}," if overwrites[lane] else "another lane of this store"
        what = f"to which {who} writes another value"
        conflicts.append(_race("writes", origin, addresses[lane], width, what))
    if not _first_store_wins:
        return mask
    kept = live.copy()
    kept[live] = ~clashes
    return stock.TensorHandle(kept, tl.int1)


def _check_atomic(pointers: Any, mask: Any) -> None:
    _in_bounds("updates", pointers, _addresses(pointers, mask))
    _launch.synchronised = True


def _before(name: str, check: Callable[..., None]) -> None:
    operation = getattr(stock.InterpreterBuilder, name)

    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        check(*args)
        return operation(self, *args, **kwargs)

    setattr(stock.InterpreterBuilder, name, checked)


def _carry(owner: type, name: str, origin_of: Callable[..., Origin | None]) -> None:
    """Make an operation pass the origin of its pointers on to its result."""
    operation = getattr(owner, name)

    def carrying(*args: Any) -> Any:
        result = operation(*args)
        if origin := origin_of(*args):
            (result[0] if isinstance(result, tuple) else result).attr["origin"] = origin
        return result

    setattr(owner, name, carrying)


def _common_origin(_: Any, condition: Any, a: Any, b: Any) -> Origin | None:
    origin: Origin | None = a.attr.get("origin")
    return origin if origin == b.attr.get("origin") else None


def install() -> None:
    _before("create_masked_load", lambda pointers, mask, *_: _check_load(pointers, mask))
    _before("create_atomic_rmw", lambda op, at, values, mask, *_: _check_atomic(at, mask))
    _before("create_atomic_cas", lambda pointers, *_: _check_atomic(pointers, True))

    builder = stock.InterpreterBuilder
    store = builder.create_masked_store
    builder.create_masked_store = lambda self, at, values, mask, *rest: store(
        self, at, values, _check_store(at, values, mask), *rest
    )
    for name in ("addptr", "bitcast", "broadcast", "expand_dims", "reshape", "trans"):
        _carry(builder, f"create_{name}", lambda _, x, *rest: x.attr.get("origin"))
    _carry(builder, "create_splat", lambda _, dtype, x: x.attr.get("origin"))
    _carry(builder, "create_select", _common_origin)
    for name in ("TensorDescHandle", "BlockPointerHandle"):  # the second is gone in Triton 3.9
        if owner := getattr(stock, name, None):
            _carry(owner, "materialize_pointers", lambda self, _: self.base.attr.get("origin"))
