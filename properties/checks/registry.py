"""Every property, by name. `kvgate.core.vocabulary` has what each claims."""

from kvgate.properties.checks import (
    attention,
    compress,
    indexer,
    life_cycle,
    merges,
    new_values,
    relations,
    reuse,
    shared_plan,
    write,
)

_MODULES = (
    *(attention, write, reuse, new_values, relations, life_cycle),
    *(merges, shared_plan, indexer, compress),
)
PROPERTIES = {each.name: each for module in _MODULES for each in module.PROPERTIES}
