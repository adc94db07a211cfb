"""Name the parts of the gate that a run was asked to leave out.

Such a run exits 0 if the rest passes. The phrases go into `Result.left_out`, which keeps every
report from calling that a whole pass.
"""

from collections.abc import Collection

from kvgate.properties import registry
from kvgate.properties.spec.region import Region, Waiver


def left_out(
    *,
    properties: Collection[str] = (),
    applicable: Collection[str] = (),
    shard: tuple[int, int] | None = None,
    sanitize: str | None = None,
    one_model: bool = False,
    waived: Collection[Waiver] = (),
    only: Region | None = None,
) -> list[str]:
    """Return a phrase for each option that narrows a run, and none for the whole gate."""
    phrases = []
    if any(name not in properties for name in applicable):
        asked = [name for name in registry.case_types() if name in properties]
        phrases.append(f"every property but {', '.join(asked)}")
    if shard and shard[1] > 1:
        phrases.append("every shard but {} of {}".format(*shard))
    if sanitize:
        phrases.append(f"the cases that are too slow under {sanitize}")
    if one_model:
        phrases.append("every layer but those of one model")
    if only:
        phrases.append(f"every case but those with {only.words()}")
    return phrases + [f"the waived region {waiver.words()}" for waiver in waived]
