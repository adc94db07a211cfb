"""Find which widely served models reach a finding, by rerunning it on their layers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from kvgate.core.verdict import Failure, Verdict
from kvgate.core.vocabulary import EXTREME_INPUTS
from kvgate.models import serving, table
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.features import FEATURES
from kvgate.properties.ops.attention.hazards import HAZARDS
from kvgate.properties.ops.attention.model_config import MODEL_FEATURES

RUNS = 6  # the most reruns of one finding, controls included
_RUNS_IF_FATAL = {"hung": 2, "crashed": 4}  # each run costs a timeout or a new process
_CHEAP_EFFORT = 300  # of two layers that are equally like the finding, a cheap one goes first
_MOST_EFFORT = 1100  # a costlier rerun is left out, unless the finding's own case is costly
_LAYER_FIELDS = ("attn_type", "causal", "kv_heads", "gqa_ratio", "head_size", "scale")
# A layer is not ruled out for lacking one of these traits. Its rerun decides.
_LEFT_TO_THE_RERUN = ("head_size", "context", "decode", "past the window")


class Reach(msgspec.Struct):
    """Which models of the table reach a finding. A model in no list cannot meet its conditions."""

    models: list[str] = []  # the finding was rerun on a layer of each, and failed
    needs: list[str] = []  # what those reruns also had, such as a server's settings
    passed: list[str] = []  # every layer that meets the finding's conditions passed its rerun
    untried: list[str] = []  # these models may reach the finding, as no rerun settled it


class Form(Protocol):
    """One way in which a finding fails. The runner, which compares failures, implements this."""

    @property
    def case(self) -> Any: ...

    @property
    def failure(self) -> Failure: ...

    @property
    def needs(self) -> set[str]:
        """The names of the traits and sizes without which the case passes."""

    def traits_missing_from(self, case: Case) -> set[str]:
        """Return the needed traits that another case lacks. Sizes are not traits."""

    def shows_in(self, case: Case, verdict: Verdict) -> bool:
        """Return whether the verdict on another case has a failure like this form's."""

    def controls(self, case: Case) -> dict[str, Any]:
        """Return, for each need that can be taken away from a case, the case without it."""


class _Trial(NamedTuple):
    """A layer that meets a form's conditions, and the cases that could show the form on it."""

    form: Form
    layer: Case
    models: list[str]
    cases: tuple[Case, ...]  # each is a step that the models can produce
    complete: bool  # whether passing all the cases shows that the layer does not reach the form
    bypassed: bool  # engines may compute the layer elsewhere, so a failure proves nothing


def unknown() -> Reach:
    """Return the reach of a failure that is not understood, which rules out no model."""
    return Reach(untried=list(dict.fromkeys(each.model for each in table.layers())))


def search(
    run: Callable[[Case], Verdict], forms: Sequence[Form], on_models: Sequence[Any]
) -> Reach:
    """Rerun a finding's forms on the table's layers, and return which models reach it.

    `on_models` are the cases of the table's layers that have already failed in the same way.
    """
    return _Search(run, forms, on_models).reach()


class _Search:
    def __init__(
        self, run: Callable[[Case], Verdict], forms: Sequence[Form], on_models: Sequence[Case]
    ) -> None:
        self._run = run
        self._forms, self._on_models = forms, on_models
        self._runs_left = _RUNS_IF_FATAL.get(forms[0].failure.code, RUNS)

    def reach(self) -> Reach:
        forms = [form for form in self._forms if serving.is_described(form.case)]
        reach = Reach() if len(forms) == len(self._forms) else unknown()
        for trial in self._in_order([x for form in forms for x in self._trials(form)]):
            self._try(trial, reach)
        reach.models = list(dict.fromkeys(reach.models))
        reach.untried = [x for x in dict.fromkeys(reach.untried) if x not in reach.models]
        others = {*reach.models, *reach.untried}
        reach.passed = [x for x in dict.fromkeys(reach.passed) if x not in others]
        return reach

    def _trials(self, form: Form) -> list[_Trial]:
        """Return a trial for each layer that may show the form. Models may share a trial."""
        trials: dict[object, _Trial] = {}
        most_effort = max(_MOST_EFFORT, 2 * form.case.effort)
        # A script keeps its lengths, which do not pass a real model's window.
        movable = not (form.case.script and (form.case.window or form.case.chunk))
        for each in table.layers():
            wanted = self._meeting_the_conditions(form, each)
            if not wanted or each.in_backend == "never":
                continue
            produced = (serving.produced(x, each) for x in wanted if x.effort <= most_effort)
            cases = tuple(case for case in produced if case)
            complete = movable and len(cases) == len(wanted)
            if any(serving.lacks_a_long_image(case, each) for case in cases):
                complete = False
            bypassed = each.in_backend == "sometimes"
            trial = _Trial(form, each.layer, [], cases, complete, bypassed)
            shared = trials.setdefault((each.layer, cases, complete, bypassed), trial)
            shared.models.append(each.model)
        return list(trials.values())

    def _meeting_the_conditions(self, form: Form, model: table.ModelLayer) -> list[Case]:
        """Return the cases of a model's layer that have all that the form needs."""
        layer = model.layer
        seen = [case for case in self._on_models if table.same_layer(case, layer)]
        moved = _on_layer(form, layer)
        if seen:
            moved.append(seen[0].but(kv_heads=layer.kv_heads))
        return [
            case
            for case in dict.fromkeys(serving.as_served(each, model) for each in moved)
            if not case.contradiction() and serving.fits_context(case, model)
            if form.traits_missing_from(case).issubset(_LEFT_TO_THE_RERUN)
        ]

    def _in_order(self, trials: list[_Trial]) -> list[_Trial]:
        """Put first the layers that were seen to fail, then those most like the finding."""
        met = Counter[object]()  # so that the first few trials have different shapes

        def rank(trial: _Trial) -> tuple[object, ...]:
            case, layer = trial.form.case, trial.layer
            shape = trial.form, table.kind_of(layer), layer.head_size, layer.gqa_ratio
            met[shape] += 1
            unlike = [
                _unlikeness(getattr(case, name), getattr(layer, name))
                for name in ("head_size", "gqa_ratio", "window")
                if name in trial.form.needs
            ]
            return (
                trial.bypassed,
                not any(table.same_layer(x, layer) for x in self._on_models),
                case.attn_type != layer.attn_type,
                sum(unlike),
                all(each.effort > _CHEAP_EFFORT for each in trial.cases),
                met[shape],
                len(table.kind_of(case)[1] ^ table.kind_of(layer)[1]),
            )

        return sorted(trials, key=rank)

    def _try(self, trial: _Trial, reach: Reach) -> None:
        """Rerun a layer, and list its models in `reach`. A refused layer's models go in no list."""
        verdicts = []
        for case in trial.cases:
            if self._runs_left < (2 if trial.form.needs else 1):
                reach.untried += trial.models
                return
            verdicts.append(verdict := self._judged(case))
            if not trial.bypassed and self._shows(trial.form, case, verdict):
                settings = _settings(case, trial.form.needs)
                reach.models += trial.models
                reach.needs += [each for each in settings if each not in reach.needs]
                return
        statuses = {verdict.status for verdict in verdicts}
        if statuses - {"passed", "refused"} or not (trial.complete or statuses == {"refused"}):
            reach.untried += trial.models
        elif "passed" in statuses:
            reach.passed += trial.models

    def _shows(self, form: Form, case: Case, verdict: Verdict) -> bool:
        """Return whether `case` fails as the form does, and passes without one of the form's needs.

        Without that control, any other fault of the model's layer would count as this finding.
        """
        if not form.shows_in(case, verdict):
            return False
        controls = form.controls(case)
        if not controls:
            return True
        # A feature or a hazard tells one fault from another better than a size does.
        telling = min(controls, key=lambda x: (x not in (*FEATURES, *HAZARDS), x))
        return self._judged(controls[telling]).status == "passed"

    def _judged(self, case: Case) -> Verdict:
        verdict = self._run(case)
        if verdict.status != "refused":  # which runs no kernel
            self._runs_left -= 1
        return verdict


def _on_layer(form: Form, layer: Case) -> list[Case]:
    """Return the form's case on a model's layer: with few queries, many, and large scores."""
    case = form.case
    fields = [*_LAYER_FIELDS, *(x for name in MODEL_FEATURES for x in FEATURES[name].fields)]
    moved = case.but(**{name: getattr(layer, name) for name in fields})
    if layer.attn_type != case.attn_type:
        if not case.against_the_oracle or case.property == "addressing":
            return []  # the property suits only some types of attention
        lost = [x.name for x in moved.used_features if layer.attn_type not in x.attn_types]
        moved = moved.without(lost).but(cached=False, layout=case.layout if layer.paged else None)
    if layer.latent:
        moved = moved.but(v_scale=1.0)

    old, new = case.window or case.chunk, layer.window or layer.chunk
    growth = new - old if old and new else 0

    def grown(length: int) -> int:
        return length + growth if old and length >= old else length

    few = [(queries, grown(keys)) for queries, keys in case.seqs]
    many = [(grown(queries) if queries > 1 else queries, grown(n)) for queries, n in case.seqs]
    cases = [moved.but(seqs=_fitted(seqs, layer)) for seqs in (few, many)]
    if "softcap" in form.needs and case.against_the_oracle:
        cases.append(cases[0].but(inputs="near_cap"))  # a model's cap leaves small scores alone
    return list(dict.fromkeys(cases))


def _fitted(seqs: list[tuple[int, int]], layer: Case) -> list[tuple[int, int]]:
    if not layer.paged:
        return [(keys, keys) for _, keys in seqs]
    if layer.attn_type == "decoder":
        return [(min(queries, keys) if keys else queries, keys) for queries, keys in seqs]
    return seqs


def _unlikeness(size: int, other: int) -> float:
    """Return how far apart two sizes are. It matters most whether a kernel pads only one."""
    gap = abs(size - other) / (size + other)
    return gap if (size.bit_count() > 1) == (other.bit_count() > 1) else 1 + gap


def _settings(case: Case, needed: set[str]) -> Iterator[str]:
    """Yield a phrase for each thing that a failing case needs besides a model's layer."""
    for feature in case.used_features:
        if feature.name == "variant":
            yield f"the setting {case.variant}"
        elif feature.name == "fp8":
            yield f"a cache of {case.kv_dtype}"
        elif feature.name == "prefix_ranges" and feature.name in needed:
            yield "an image in the prompt"
        elif feature.name not in MODEL_FEATURES:
            yield feature.words(case)
    if needed & {"k_scale", "v_scale"}:
        yield "cache scales other than 1"
    if "page_size" in needed:
        yield f"page size {case.page_size}"
    if needed & {"dtype", case.dtype}:
        yield f"dtype {case.dtype}"
    if case.property == "merge_ranks":
        yield "context parallelism"
    yield from sorted(needed & {"padding", "empty rows", "idle sequences"})
    if case.layout:
        yield f"the {case.layout} layout"
    if case.inputs in EXTREME_INPUTS:
        yield f"extreme inputs ({EXTREME_INPUTS[case.inputs]})"
    for name in case.hazards:
        if name != "shuffled_pages":  # which every server has
            yield f"{name} ({HAZARDS[name].means})"
