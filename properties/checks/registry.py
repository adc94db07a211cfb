"""Every property, by name. `kvgate.core.vocabulary` has what each claims."""

from kvgate.properties.checks import (
    attention,
    life_cycle,
    merge_states,
    relations,
    reuse,
    shared_plan,
    write,
)

PROPERTIES = {
    each.name: each
    for module in (attention, write, reuse, relations, life_cycle, merge_states, shared_plan)
    for each in module.PROPERTIES
}
