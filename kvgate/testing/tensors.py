"""`kvgate.assert_close` and `kvgate.capture`: the judge, on the caller's own tensors."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kvgate.core.errors import CannotRun, Mismatch
from kvgate.core.precision import Precision
from kvgate.core.verdict import Diagnosis, Failure
from kvgate.properties import captures, operations
from kvgate.properties.captures import GivenCall
from kvgate.properties.judge.suspects import verdict_of
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.checks.given_call import judge_call
from kvgate.properties.ops.attention.diagnosis.output import diagnose
from kvgate.properties.ops.attention.inputs import capture_file, given
from kvgate.properties.ops.attention.inputs.arguments import Call, batch_from, checked_lse
from kvgate.properties.ops.attention.judge.judge import Observed
from kvgate.reports import findings
from kvgate.runner.result import Finding
from kvgate.testing.defaults import torch_defaults


@torch_defaults()
def assert_close(
    output: Any,
    /,
    *,
    operation: str = "attention",
    after: Mapping[str, Any] | None = None,
    lse: Any = None,
    precision: Precision | None = None,
    sample: int | None = None,
    **batch: Any,
) -> None:
    """Raise `kvgate.Mismatch` unless `output` is right for these tensors, up to rounding.

    The keywords are fields of `kvgate.Batch`, with caches that already hold the step. Given `key`,
    `value` and `slot_mapping`, the write is judged too. Arrays of NumPy, JAX or any library with
    DLPack will do for tensors. Whatever is left out has the default of a case file.

    Every query is judged, unless `sample` asks for at most that many of each sequence. A ValueError
    means that the tensors do not fit together, or cannot show whether the output is right.

    To judge another operation than attention, name it in `operation`, and give the fields of its
    batch as they were before the call. `after` then has each tensor that the call changed in
    place, as the call left it. `output` is None if the operation returns nothing.
    """
    __tracebackhide__ = True
    _check_settings(precision, sample, operation, after)
    if operation != "attention":
        results = {"": output, "lse": lse, **(after or {})}
        other = GivenCall.of(operation, batch, results, precision or Precision())
        if (result := other.judge()).failures:
            finding = Finding(other.case, result.failures[0], verdict_of(result.reproducing()))
            raise Mismatch("FAIL  " + "\n".join(findings.described(finding)))
    else:
        call = _call_from(output, lse, precision, batch)
        case = given.case_of(call.batch)
        result, observed = judge_call(call, case, sample)
        if result.failures:
            raise Mismatch(_report(call.batch, case, result.failures[0], observed))
    if result.doubt:
        raise ValueError(f"these tensors cannot show whether the output is right: {result.doubt}")


@torch_defaults()
def capture(
    path: str | os.PathLike[str],
    output: Any,
    /,
    *,
    only_if_wrong: bool = False,
    sequences: Iterable[int] | None = None,
    operation: str = "attention",
    after: Mapping[str, Any] | None = None,
    lse: Any = None,
    precision: Precision | None = None,
    sample: int | None = None,
    **batch: Any,
) -> bool:
    """Save a call for `kvgate replay`, with only the pages that it uses. Return whether it did.

    The arguments are those of `assert_close`, and `sequences` picks some of the batch. With
    `only_if_wrong`, a call is saved unless it is shown to be right. If the batch is then too large
    to replay, the sequence that failed is saved alone. Tensors that cannot be judged, or that do
    not fit together, are saved with a warning and raise nothing.

    The call of another operation than attention is saved whole.
    """
    _check_settings(precision, sample, operation, after)
    if sequences is not None and operation != "attention":
        raise TypeError(f"sequences applies only to attention, and not to {operation}")
    if sample is not None and not only_if_wrong:
        raise ValueError("sample needs only_if_wrong, since nothing is judged without it")
    try:
        if operation != "attention":
            results = {"": output, "lse": lse, **(after or {})}
            return _capture_other(Path(path), only_if_wrong, operation, batch, results, precision)
        try:
            call = _call_from(output, lse, precision, batch)
            case = given.case_of(call.batch)
            if case.paged:
                given.pages_of(call.batch, case)
        except ValueError as error:
            capture_file.save_as_given(Path(path), batch | {"output": output, "lse": lse}, error)
            _warn(f"{path} holds a call that cannot be judged or replayed: {error}")
            return True

        failure, doubt = _fault_or_doubt(call, case, sample) if only_if_wrong else (None, None)
        if only_if_wrong and not (failure or doubt):
            return False
        if sequences is None and failure and failure.row and capture_file.too_large(case):
            sequences = [failure.row.seq]
        saved = capture_file.save(Path(path), call, sequences)
    except CannotRun as error:
        raise OSError(str(error)) from None
    if doubt:
        _warn(f"{path} holds a call that cannot be judged: {doubt}")
    if problem := capture_file.why_not_replayable(saved):
        _warn(f"{path} cannot be replayed: {problem}")
    return True


def _check_settings(precision: object, sample: object, operation: str, after: object) -> None:
    if operation == "attention" and after is not None:
        raise TypeError("attention takes no `after`: give the caches as the step left them")
    if operation != "attention" and sample is not None:
        raise TypeError(f"sample applies only to attention, and not to {operation}")
    if not isinstance(precision, Precision | None):
        raise ValueError(f"precision must be a kvgate.Precision, not {precision!r}")
    if sample is not None and (type(sample) is not int or sample < 1):
        raise ValueError(f"sample must be a number of queries, at least 1, not {sample!r}")


def _call_from(output: Any, lse: Any, precision: Precision | None, fields: dict[str, Any]) -> Call:
    batch = batch_from(output, fields)
    return Call(batch, checked_lse(lse, batch), precision or Precision())


def _capture_other(
    path: Path,
    only_if_wrong: bool,
    operation: str,
    fields: dict[str, Any],
    results: dict[str, Any],
    precision: Precision | None,
) -> bool:
    operations.named(operation)  # An unknown name is the caller's error, and not the tensors'.
    try:
        call = GivenCall.of(operation, fields, results, precision or Precision())
        result = call.judge()
    except ValueError as error:
        after = {f"after.{name or 'output'}": x for name, x in results.items()}
        captures.save_as_given(path, fields | after, error)
        _warn(f"{path} holds a call that cannot be judged or replayed: {error}", depth=5)
        return True
    if only_if_wrong and not result.failures and result.conclusive:
        return False
    call.save(path)
    if result.doubt and not result.failures:
        _warn(f"{path} holds a call that cannot be judged: {result.doubt}", depth=5)
    return True


def _fault_or_doubt(
    call: Call, case: Case, sample: int | None
) -> tuple[Failure | None, str | None]:
    """Return what is wrong with a call, or else why it cannot be judged. A right call has none."""
    try:
        result, _ = judge_call(call, case, sample)
    except ValueError as error:
        return None, str(error)
    if result.failures:
        return result.failures[0], None
    return None, str(result.doubt) if result.doubt else None


def _warn(message: str, depth: int = 4) -> None:
    warnings.warn(f"kvgate: {message}", stacklevel=depth)


def _report(b: Batch, case: Case, failure: Failure, observed: Observed | None) -> str:
    pages = given.pages_of(b, case) if case.paged else None

    def slot_of(seq: int, position: int) -> int:
        page, offset = divmod(position, case.page_size)
        return -1 if pages is None else int(pages[seq][page]) * case.page_size + offset

    if observed is None:
        case, diagnosis = case.but(property="write"), Diagnosis(failure.code)
    else:
        diagnosis = diagnose(observed, case, failure, slot_of)
    finding = Finding(case.but(inputs="captured"), failure, diagnosis)
    return "FAIL  " + "\n".join(findings.described(finding))
