"""Every property, by name. `kvgate.core.vocabulary` has what each claims."""

from kvgate.properties.checks import (
    attention,
    compress,
    indexer,
    life_cycle,
    merges,
    relations,
    reuse,
    shared_plan,
    write,
)

_MODULES = attention, write, reuse, relations, life_cycle, merges, shared_plan, indexer, compress
PROPERTIES = {each.name: each for module in _MODULES for each in module.PROPERTIES}
