"""Name the key that a row dropped, read twice or took from elsewhere.

If V is zero except for a 1 in one channel of some slots, that channel of the output is the weight
that the kernel gave those slots. A few such runs narrow any number of slots down to one.

A weight of zero may also mean that the output was never stored, and a weight that is not zero may
come from no slot at all. Two more runs, with V all ones and all zeros, rule those cases out.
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
from ..memory.placement import slots_in

_EXHAUSTIVE_RUNS = 8  # Keys are weighed one by one once that takes no more runs than this.
_FAINT = 1e-4  # A key below this share of the heaviest one may underflow in a sound kernel.


class _Weigher:
    """A probe of the weights in one row of the kernel. Without pages, a slot is a row of `key`."""

    def __init__(self, tested: BackendUnderTest, case: Case, row: Row) -> None:
        self.case, self.row = case, row
        self.step = step = Step(tested, case).run()
        placement, first = step.placed.placement, step.placed.first_rows
        if case.paged:
            self.slots = placement.slots
            self.all_slots = slots_in(placement.present, case.page_size)
        else:
            self.slots = [np.arange(first[seq], first[seq + 1]) for seq in range(len(case.seqs))]
            self.all_slots = np.arange(case.tokens + case.padding)
        truth = step.stored_problem.sequences[row.seq].with_one_row(row.query, row.head).attend()
        self.visible = np.flatnonzero(truth.logits[0, 0].isfinite().numpy())
        self.weights = (truth.logits[0, 0] - truth.lse[0, 0]).exp().numpy()

    def weigh(self, groups: list[np.ndarray], signs: list[np.ndarray] | None = None) -> np.ndarray:
        """Run the kernel once, and return the total weight of each group of slots."""
        case, placed = self.case, self.step.placed
        unit = storable(1, case.value_scale)
        values = torch.zeros(len(self.all_slots), case.kv_heads, case.value_channels)
        for channel, group in enumerate(groups):
            sign = torch.from_numpy(signs[channel]).float()[:, None] if signs else 1
            values[np.searchsorted(self.all_slots, group), :, channel] = unit * sign
        part: Part = "key" if case.latent else "value"
        values = values.to(placed.new[part].dtype)
        if case.latent:
            values = torch.nn.functional.pad(values, (0, case.head_size - case.value_channels))
        if case.paged:
            placed.store(part, self.all_slots, values)
            rows = self.step.writes.rows
            new_slots = placed.slot_mapping[rows].numpy()
            placed.new[part][rows] = values[np.searchsorted(self.all_slots, new_slots)]
        else:
            placed.new[part] = values
        if not case.cached:
            placed.tensors[part].copy_(placed.new[part])
        token = self.step.problem.token(self.row)
        return self.step.run().returned[token, self.row.head, : len(groups)].numpy() / unit

    def in_every_channel(self, slots: np.ndarray) -> np.ndarray:
        """Return the weight of the same slots, as each channel of the output gives it."""
        return self.weigh([slots] * self.case.value_channels)

    def place(self, slot: int) -> str:
        page, offset = divmod(int(slot), self.case.page_size)
        return f"page {page:,}, offset {offset}" if self.case.paged else f"row {slot} of key"


def _forbidden_read(weigher: _Weigher) -> tuple[str, str] | None:
    """Find a slot that the row read but must not read. Return a cause and its words."""
    case, seq = weigher.case, weigher.row.seq
    suspects = np.setdiff1d(weigher.all_slots, weigher.slots[seq][weigher.visible])
    if not len(suspects):
        return None
    while True:
        groups = np.array_split(suspects, min(len(suspects), max(2, case.value_channels)))
        weights = weigher.weigh(groups[: case.value_channels])
        if not (np.isfinite(weights).all() and (weights > 0).any()):
            return None
        suspects = groups[int((weights > 0).argmax())]
        if len(suspects) == 1:
            break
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
    found = (words for region, words in regions.items() if slot in unowned.get(region, ()))
    return "foreign-slot", f"read {place}, {next(found, 'which no sequence owns')}"


def _misweighed(weigher: _Weigher) -> tuple[str | None, str] | None:
    """Find a key that the row did not read exactly once. Weight that is lost has no cause."""
    size, weights = weigher.case.value_channels, weigher.weights
    slots = weigher.slots[weigher.row.seq]
    keys = weigher.visible[weights[weigher.visible] > _FAINT * weights.max(initial=0)]
    while size > 1 and len(keys) > _EXHAUSTIVE_RUNS * size:
        groups = np.array_split(keys, size)
        # A plain sum shows many lost keys. With alternating signs it cancels, and shows even one.
        ranks = [weights[group].argsort(kind="stable").argsort() for group in groups]
        alternating = [1.0 - 2 * (rank % 2) for rank in ranks]
        surprise = np.zeros(size)
        for signs in ([np.ones(len(group)) for group in groups], alternating):
            pairs = zip(groups, signs, strict=True)
            wanted = np.array([weights[group] @ sign for group, sign in pairs])
            got = weigher.weigh([slots[group] for group in groups], signs)
            missing = np.where(got == 0, 10, 1)
            surprise += missing * np.abs(got - wanted) / (0.05 * np.abs(wanted) + weights.max())
        keys = groups[int(np.nan_to_num(surprise).argmax())]
    if not len(keys):
        return None
    runs = [keys[start : start + size] for start in range(0, len(keys), size)]
    measured = [weigher.weigh(list(slots[run][:, None])) for run in runs]
    ratio = np.concatenate(measured) / weights[keys]
    if not np.isfinite(ratio).all():
        return None

    def describe(culprits: np.ndarray) -> str:
        others = len(culprits) - 1
        more = f" (and {others} more, up to {culprits[-1]:,})" if others else ""
        return f"key {culprits[0]:,}{more}: {weigher.place(slots[culprits[0]])}"

    if (ratio == 0).any():
        return "dropped-key", f"never read {describe(keys[ratio == 0])}"
    twice, once = (np.abs(ratio / ratio.min() - times) < 0.05 * times for times in (2, 1))
    if twice.any() and (twice | once).all():
        return "doubled-key", f"twice read {describe(keys[twice])}"
    if once.all() and 0 < ratio.max() < 0.95:
        return None, (
            f"gave each key {ratio.mean():.0%} of its weight: "
            "the softmax counts something whose value is not read, or the values are scaled"
        )
    return None


def name_token(tested: BackendUnderTest, case: Case, row: Row) -> Diagnosis:
    # A NaN in unowned memory would hide the weights that are to be measured.
    case = case.but(hazards=tuple(name for name in case.hazards if HAZARDS[name].kind != "nan"))
    if case.fp8_output:  # Such an output is too coarse to measure weights with.
        return Diagnosis()
    # A latent cache's values are keys too, and only the census has a query that ignores them.
    case = case.but(inputs="census", excerpt=None) if case.latent else case
    weigher = _Weigher(tested, case, row)
    found = _misread_keys(weigher)
    if not found.lines or weigher.in_every_channel(weigher.all_slots[:0]).any():
        return Diagnosis()
    if found.cause not in ("dropped-key", "wrong-slot"):
        return found
    silent = weigher.in_every_channel(weigher.all_slots) == 0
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


def _misread_keys(weigher: _Weigher) -> Diagnosis:
    found = [finding for finding in (_misweighed(weigher), _forbidden_read(weigher)) if finding]
    found = [finding for finding in found if finding[0]] or found
    lines = tuple(f"{weigher.step.problem.name(weigher.row)} {words}" for _, words in found)
    if len(found) == 2:  # The row missed its own key, and read another slot instead.
        return Diagnosis("wrong-slot", lines)
    return Diagnosis(found[0][0] if found else None, lines)


def _drops_keys_when_longer(tested: BackendUnderTest, case: Case, row: Row) -> bool:
    """Return whether the row, given more keys, reads some of them and still drops others."""
    more = 2 * case.page_size  # Add whole pages, so that the last page stays as full as it is.
    seqs = [(q if case.paged else q + more, n + more) for q, n in case.seqs]
    longer = case.but(seqs=seqs)
    if case.excerpt or longer.contradiction() or tested.refusal(longer):
        return False
    weigher = _Weigher(tested, longer, row)
    if not weigher.in_every_channel(weigher.all_slots).all():
        return False
    return _misread_keys(weigher).cause in ("dropped-key", "wrong-slot")
