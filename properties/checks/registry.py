"""Every property, by name. `kvgate.core.vocabulary` has what each claims."""

from kvgate.properties.ops.attention.checks import (
    attention,
    life_cycle,
    new_values,
    relations,
    reuse,
    shared_plan,
)
from kvgate.properties.ops.cache_write import operation as write
from kvgate.properties.ops.compress import operation as compress
from kvgate.properties.ops.indexer import operation as indexer
from kvgate.properties.ops.merge import operation as merges

_MODULES = (
    *(attention, write, reuse, new_values, relations, life_cycle),
    *(merges, shared_plan, indexer, compress),
)
PROPERTIES = {each.name: each for module in _MODULES for each in module.PROPERTIES}
