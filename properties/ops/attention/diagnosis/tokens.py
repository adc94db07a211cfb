"""Name the key that a row dropped, doubled or took from elsewhere.

With V zero everywhere but for a 1 in one channel of some slots, the kernel's output is the weight
that it gave those slots. A few such runs narrow any number of slots down to one.

A weight of zero may also mean that the output was never stored, and a weight that is not zero may
come from no slot at all. Two more runs, with V all ones and all zeros, rule those out.
"""

import numpy as np
import torch

from kvgate.core.verdict import Diagnosis, Row
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.reference.layouts import Part

from ..case import Case
from ..checks.step import Step
from ..hazards import HAZARDS
from ..inputs.generated import storable

_EXHAUSTIVE_RUNS = 8
_FAINT = 1e-4  # of the heaviest key: a lighter one may underflow in a sound kernel


class _Weigher:
    """Weighs groups of slots as one row of the kernel does. Without pages, a slot is a row."""

    def __init__(self, tested: BackendUnderTest, case: Case, row: Row) -> None:
        self.case, self.row = case, row
        self.step = step = Step(tested, case).run()
        placement, first = step.placed.placement, step.placed.first_rows
        if case.paged:
            self.slots = placement.slots
            self.every = (
                placement.present[:, None] * case.page_size + np.arange(case.page_size)
            ).ravel()
        else:
            self.slots = [np.arange(first[seq], first[seq + 1]) for seq in range(len(case.seqs))]
            self.every = np.arange(case.tokens + case.padding)
        truth = step.stored.sequences[row.seq].with_one_row(row.query, row.head).attend()
        self.visible = np.flatnonzero(truth.logits[0, 0].isfinite().numpy())
        self.weights = (truth.logits[0, 0] - truth.lse[0, 0]).exp().numpy()

    def weigh(self, groups: list[np.ndarray], signs: list[np.ndarray] | None = None) -> np.ndarray:
        case, placed = self.case, self.step.placed
        unit = storable(1, case.value_scale)
        values = torch.zeros(len(self.every), case.kv_heads, case.value_channels)
        for channel, group in enumerate(groups):
            sign = torch.from_numpy(signs[channel]).float()[:, None] if signs else 1
            values[np.searchsorted(self.every, group), :, channel] = unit * sign
        part: Part = "key" if case.latent else "value"
        values = values.to(placed.new[part].dtype)
        if case.latent:
            values = torch.nn.functional.pad(values, (0, case.head_size - case.value_channels))
        if case.paged:
            placed.store(part, self.every, values)
            rows = self.step.writes.rows
            placed.new[part][rows] = values[
                np.searchsorted(self.every, placed.slot_mapping[rows].numpy())
            ]
        else:
            placed.new[part] = values
        if not case.cached:
            placed.tensors[part].copy_(placed.new[part])
        token = self.step.problem.token(self.row)
        return self.step.run().returned[token, self.row.head, : len(groups)].numpy() / unit

    def in_every_channel(self, slots: np.ndarray) -> np.ndarray:
        """Returns the weight of the same slots, as each channel of the output gives it."""
        return self.weigh([slots] * self.case.value_channels)

    def place(self, slot: int) -> str:
        page, offset = divmod(int(slot), self.case.page_size)
        return f"page {page:,}, offset {offset}" if self.case.paged else f"row {slot} of key"


def _intruder(weigher: _Weigher) -> tuple[str, str] | None:
    """A slot that the row must not read, and did."""
    case, seq = weigher.case, weigher.row.seq
    suspects = np.setdiff1d(weigher.every, weigher.slots[seq][weigher.visible])
    while len(suspects):
        groups = np.array_split(suspects, min(len(suspects), max(2, case.value_channels)))
        weights = weigher.weigh(groups[: case.value_channels])
        if not (np.isfinite(weights).all() and (weights > 0).any()):
            return None
        suspects = groups[int((weights > 0).argmax())]
        if len(suspects) == 1:
            break
    else:
        return None
    slot, place = suspects[0], weigher.place(suspects[0])
    for owner in (seq, *range(len(case.seqs))):
        for key in np.flatnonzero(weigher.slots[owner] == slot):
            if owner == seq:
                return "masked-key", f"read key {key:,}, which it must not see: {place}"
            return "foreign-slot", f"read key {key:,} of sequence {owner}: {place}"
    regions = {
        "tail": "past the end of a sequence",
        "expired": "a page before the window",
        "spare": "a page that only a spare table column names",
    }
    unowned = weigher.step.placed.placement.unowned if case.paged else {}
    where = next(
        (regions[r] for r in regions if slot in unowned.get(r, ())), "which no sequence owns"
    )
    return "foreign-slot", f"read {place}, {where}"


def _misweighed(weigher: _Weigher) -> tuple[str | None, str] | None:
    """A key that the row must read once, and did not. Or, with no cause, weight that is lost."""
    size, slots, weights = (
        weigher.case.value_channels,
        weigher.slots[weigher.row.seq],
        weigher.weights,
    )
    keys = weigher.visible[weights[weigher.visible] > _FAINT * weights.max(initial=0)]
    while len(keys) > _EXHAUSTIVE_RUNS * size > _EXHAUSTIVE_RUNS:
        groups = np.array_split(keys, size)
        # Plain sums show many keys lost. Signs that alternate by weight cancel, and show one.
        alternating = [
            1.0 - 2 * (weights[group].argsort(kind="stable").argsort() % 2) for group in groups
        ]
        surprise = np.zeros(size)
        for signs in ([np.ones(len(group)) for group in groups], alternating):
            wanted = np.array(
                [weights[group] @ sign for group, sign in zip(groups, signs, strict=True)]
            )
            got = weigher.weigh([slots[group] for group in groups], signs)
            missing = np.where(got == 0, 10, 1)
            surprise += missing * np.abs(got - wanted) / (0.05 * np.abs(wanted) + weights.max())
        keys = groups[int(np.nan_to_num(surprise).argmax())]
    if not len(keys):
        return None
    runs = [keys[start : start + size] for start in range(0, len(keys), size)]
    ratio = (
        np.concatenate([weigher.weigh(list(slots[run][:, None])) for run in runs]) / weights[keys]
    )
    if not np.isfinite(ratio).all():
        return None

    def naming(culprits: np.ndarray) -> str:
        more = (
            f" (and {len(culprits) - 1} more, up to {culprits[-1]:,})" if len(culprits) > 1 else ""
        )
        return f"key {culprits[0]:,}{more}: {weigher.place(slots[culprits[0]])}"

    if (ratio == 0).any():
        return "dropped-key", f"never read {naming(keys[ratio == 0])}"
    twice, once = (np.abs(ratio / ratio.min() - times) < 0.05 * times for times in (2, 1))
    if twice.any() and (twice | once).all():
        return "doubled-key", f"twice read {naming(keys[twice])}"
    if once.all() and 0 < ratio.max() < 0.95:
        return None, (
            f"gave each key {ratio.mean():.0%} of its weight: "
            "the softmax counts something whose value is not read, or the values are scaled"
        )
    return None


def name_token(tested: BackendUnderTest, case: Case, row: Row) -> Diagnosis:
    # NaN would drown the measurement.
    case = case.but(hazards=tuple(name for name in case.hazards if HAZARDS[name].kind != "nan"))
    if case.fp8_output:  # too coarse to weigh with
        return Diagnosis()
    # A latent cache's values are keys too, and only the census has a query that ignores them.
    case = case.but(inputs="census", excerpt=None) if case.latent else case
    weigher = _Weigher(tested, case, row)
    found = _weighed(weigher)
    if not found.lines or weigher.in_every_channel(weigher.every[:0]).any():
        return Diagnosis()
    if found.cause not in ("dropped-key", "wrong-slot"):
        return found
    silent = weigher.in_every_channel(weigher.every) == 0
    if not silent.any():
        return found
    if not silent.all():
        line = (
            f"{weigher.step.problem.name(row)} is 0 in channel {silent.argmax()}, whatever V "
            "holds: that channel is never read, or never stored"
        )
        return Diagnosis(None, (line,))
    if _drops_keys_when_longer(tested, case, row):
        return found
    return Diagnosis(None, (f"{found.lines[0]}; or else that row is never stored",))


def _weighed(weigher: _Weigher) -> Diagnosis:
    found = [finding for finding in (_misweighed(weigher), _intruder(weigher)) if finding]
    found = [finding for finding in found if finding[0]] or found
    lines = tuple(f"{weigher.step.problem.name(weigher.row)} {words}" for _, words in found)
    return Diagnosis("wrong-slot" if len(found) == 2 else found[0][0] if found else None, lines)


def _drops_keys_when_longer(tested: BackendUnderTest, case: Case, row: Row) -> bool:
    """Whether the row, given more keys, shows some of them in its output and still drops others."""
    more = 2 * case.page_size  # whole pages, so that the last one stays as full as it is
    seqs = [(q if case.paged else q + more, n + more) for q, n in case.seqs]
    longer = case.but(seqs=seqs)
    if case.excerpt or longer.contradiction() or tested.refusal(longer):
        return False
    weigher = _Weigher(tested, longer, row)
    if not weigher.in_every_channel(weigher.every).all():
        return False
    return _weighed(weigher).cause in ("dropped-key", "wrong-slot")
