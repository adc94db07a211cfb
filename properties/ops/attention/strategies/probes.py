"""Cases just outside what a backend declares, to see what it does with them."""

from collections.abc import Callable

from kvgate.properties.search.steps import adapted
from kvgate.properties.search.suite import edge_cases

from ..capabilities import Capabilities
from ..case import Case
from ..features import CASE_FEATURES
from .features import with_features

_PAGES = (48, 544, 1024, 1056)


def probes(c: Capabilities, refuses: Callable[[Case], bool]) -> dict[str, tuple[Case, bool]]:
    """Return a case for each feature and large page size that is undeclared or refused, by name.

    Each case comes with whether the backend's own `unsupported` refuses it.
    """
    plain = edge_cases(c, "visibility", lambda x: not (c.reasons_against(x) or refuses(x)), 0)
    if not plain:
        return {}
    wide, found = c.widened(), {}
    layer = plain[0].but(property="accuracy", inputs="peaked", kv_heads=min(2, plain[0].kv_heads))
    layer = layer.but(seqs=adapted([(6, 40), (1, 21)], layer, c))
    for name in CASE_FEATURES:
        case = with_features(layer, [name], wide)
        if name in case.features and not wide.reasons_against(case):
            found[name] = case
    census = layer.but(property="visibility", inputs="keyed_census")
    for page in _PAGES:
        if layer.paged and page % min(c.values("page_size")) == 0:
            seqs = adapted([(3, page + 2), (1, 2 * page + 1)], layer, c)
            found[f"page_size {page}"] = census.but(page_size=page, seqs=seqs)
    outside = (name for name, case in found.items() if c.reasons_against(case) or refuses(case))
    return {name: (found[name], refuses(found[name])) for name in outside}
