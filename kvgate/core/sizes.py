"""The sizes that a backend declares: a list of them, a predicate, or None for any."""

from collections.abc import Callable, Collection, Iterable

Sizes = Collection[int] | Callable[[int], bool] | None


def allows(sizes: Sizes, size: int) -> bool:
    return sizes is None or bool(sizes(size) if callable(sizes) else size in sizes)


def within(
    declared: Sizes, favourites: tuple[int, ...], universe: Iterable[int]
) -> tuple[int, ...]:
    """Return the declared sizes that are worth trying, the favourites first."""
    chosen = [size for size in favourites if allows(declared, size)]
    if isinstance(declared, tuple):  # a list is tested whole, unless it is a long range
        rest = [size for size in declared if size not in chosen]
        return tuple(dict.fromkeys([*chosen, *rest[:: 1 + len(rest) // 16], *rest[-1:]]))
    if declared and len(chosen) < 4:  # a predicate has refused most of the favourites
        chosen += [size for size in universe if size not in chosen and allows(declared, size)][:4]
    return tuple(chosen)
