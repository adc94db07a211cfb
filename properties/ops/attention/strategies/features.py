"""Give a case a feature, and take away the features that cannot be combined with it."""

from collections.abc import Collection

from kvgate.core.choices import SIMPLEST, Choices

from ..capabilities import Capabilities
from ..case import Case
from ..features import FEATURES


def with_feature(case: Case, name: str, c: Capabilities, choices: Choices = SIMPLEST) -> Case:
    """Return the case with new values for a feature, if its attention type can have that."""
    feature = FEATURES[name]
    if case.attn_type not in feature.attn_types:
        return case
    excluding = [other for other in FEATURES if name in FEATURES[other].excludes]
    case = case.without([*feature.excludes, *excluding])
    for needed in feature.needs:
        if FEATURES[needed] not in case.used_features:
            case = with_feature(case, needed, c, choices)
    return case.but(**feature.drawn(case, c, choices))


def with_features(case: Case, names: Collection[str], c: Capabilities) -> Case:
    """Return the case with each of `names` that it can have, and all that the backend requires."""
    for wanted in ({*names, *c.requires}, c.requires):
        for name in FEATURES:
            if name in wanted and name not in case.features:
                case = with_feature(case, name, c)
    return case
