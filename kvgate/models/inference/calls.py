"""The attention calls of a model's run: which were judged, and whether that is enough to pass."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.model_config import MODEL_FEATURES, in_words, named_modules

Outcome = Literal["judged", "refused", "inconclusive"]


class ModelCall(NamedTuple):
    module: str  # its path in the model
    case: Case
    outcome: Outcome
    reason: str = ""  # why the call was not judged


def reasons(calls: list[ModelCall], outcome: Outcome) -> dict[str, int]:
    return dict(Counter(call.reason for call in calls if call.outcome == outcome))


def largest(calls: list[ModelCall]) -> dict[str, int]:
    """Return the maximum of each size among the calls that were judged."""
    sizes = Counter[str]()
    for call in calls:
        if call.outcome == "judged":
            sizes |= Counter(call.case.sizes())
    return dict(sizes)


def not_judged(calls: list[ModelCall]) -> Iterator[str]:
    """Yield a phrase for each reason why calls were not judged, with the layers that made them."""
    modules = defaultdict(list)
    for call in calls:
        if call.outcome != "judged":
            modules[call.outcome, call.reason].append(call.module)
    for (outcome, reason), paths in modules.items():
        some = f"{len(paths)} of the {len(calls)} calls, in {named_modules(paths)}"
        how = "which went to the oracle" if outcome == "refused" else "which proved nothing"
        yield f"{some}, {how} ({reason})"


def never_tried(calls: list[ModelCall], layers: Iterable[Case]) -> Iterator[str]:
    """Yield a phrase for each of the model's `layers` whose features no call exercised."""
    called = {(call.case.attn_type, call.case.features) for call in calls}
    for layer in layers:
        if (layer.attn_type, layer.features & MODEL_FEATURES) not in called:
            yield f"the model's {in_words(layer)}, which transformers does not run in that form"
    for kind, own in _by_kind(calls).items():
        window, longest = own[0].case.window, max(call.case.max_seq_len for call in own)
        if window and window >= longest:
            yield f"the edge of the window of the {kind}, as no request has over {longest:,} keys"


def gaps(calls: list[ModelCall]) -> Iterator[str]:
    """Yield what had to be judged and was not.

    Each kind of layer that the target takes must have been judged on the long request, in a batch
    of several. A kind that the target refuses altogether is left out, and is no gap.
    """
    for kind, own in _by_kind(calls).items():
        batches = [call for call in own if len(call.case.seqs) > 1]
        longest = max(call.case.max_seq_len for call in batches)
        # The long request has two steps, and a backend for decodes or for prefills takes only one.
        long = [call for call in batches if call.case.max_seq_len >= longest - 1]
        taken = any(call.outcome != "refused" for call in own)
        if taken and not any(call.outcome == "judged" for call in long):
            why = long[-1].reason
            yield f"the {kind} were not judged on {longest:,} keys in a batch of several: {why}"


def _by_kind(calls: list[ModelCall]) -> dict[str, list[ModelCall]]:
    kinds = defaultdict(list)
    for call in calls:
        kinds[in_words(call.case)].append(call)
    return kinds
