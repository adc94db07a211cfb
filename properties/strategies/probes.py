"""Cases just outside what a backend declares, to see what it does with them."""

import dataclasses

from kvgate.properties.features import CASE_FEATURES
from kvgate.properties.spec import sizes
from kvgate.properties.spec.capabilities import Capabilities, allows
from kvgate.properties.spec.case import Case
from kvgate.properties.strategies.drawing import adapted
from kvgate.properties.strategies.edges import edge_cases
from kvgate.properties.strategies.features import with_features

_PAGES = (48, 544, 1024, 1056)


def widened(c: Capabilities) -> Capabilities:
    return dataclasses.replace(c, features={*c.features, *CASE_FEATURES}, page_sizes=None)


def probes(c: Capabilities) -> dict[str, Case]:
    """By name: each feature that is not declared, and each refused multiple of a page size."""
    wide, found = widened(c), {}
    plain = edge_cases(c, "visibility", lambda case: not c.reasons_against(case), 0)[0]
    plain = plain.but(property="accuracy", inputs="peaked", kv_heads=min(2, plain.kv_heads))
    plain = plain.but(seqs=adapted([(6, 40), (1, 21)], plain, c))
    for name in CASE_FEATURES:
        case = with_features(plain, [name], wide)
        if name not in c.features and name in case.features and not wide.reasons_against(case):
            found[name] = case
    for page in _PAGES if plain.paged else ():
        if not allows(c.page_sizes, page) and page % min(sizes.page_sizes(c)) == 0:
            seqs = adapted([(3, page + 2), (1, 2 * page + 1)], plain, c)
            found[f"page_size {page}"] = plain.but(
                property="visibility", inputs="keyed_census", page_size=page, seqs=seqs
            )
    return found
