"""`kvgate.assert_close` and `kvgate.capture`: the judge, on the caller's own tensors."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from kvgate.core.errors import CannotRun, Mismatch
from kvgate.core.precision import Precision
from kvgate.properties.arrays import as_tensor
from kvgate.properties.diagnosis.output import diagnose
from kvgate.properties.inputs import captured, given
from kvgate.properties.inputs.arguments import batch_from, checked_tensor
from kvgate.properties.judge.judge import ALL_ZEROS, Observed, judge
from kvgate.properties.spec.batch import Batch
from kvgate.properties.spec.case import Case
from kvgate.reports import findings
from kvgate.runner.result import Finding
from kvgate.testing.defaults import torch_defaults


@torch_defaults()
def assert_close(
    output: Any,
    /,
    *,
    lse: Any = None,
    precision: Precision | None = None,
    **batch: Any,
) -> None:
    """Raise `kvgate.Mismatch` unless `output` is the attention of these tensors, up to rounding.

    The keywords are fields of `kvgate.Batch`, with caches that already hold the step. Arrays of
    NumPy, JAX or any library with DLPack will do for tensors. Whatever is left out has the default
    of a case file. If only a sample of the queries can be judged, a warning says so. Tensors that
    do not fit together raise a ValueError.
    """
    __tracebackhide__ = True
    b = batch_from(output, batch)
    case = given.case_of(b)
    observed = _observed(b, case, lse, precision)
    result = judge(*observed)
    for caveat in dict.fromkeys(result.caveats):
        warnings.warn(f"kvgate: {caveat}", stacklevel=3)
    if result.failures:
        pages = given.pages_of(b, case) if case.paged else None

        def slot_of(seq: int, position: int) -> int:
            page, offset = divmod(position, case.page_size)
            return -1 if pages is None else int(pages[seq][page]) * case.page_size + offset

        failure = result.failures[0]
        diagnosis = diagnose(observed, case, failure, slot_of)
        finding = Finding(case.but(inputs="captured"), failure, diagnosis)
        raise Mismatch("FAIL  " + "\n".join(findings.described(finding)))
    if not result.conclusive:
        raise ValueError(f"these tensors cannot show whether the output is right: {ALL_ZEROS}")


@torch_defaults()
def capture(
    path: str | os.PathLike[str],
    output: Any,
    /,
    *,
    only_if_wrong: bool = False,
    sequences: Iterable[int] | None = None,
    lse: Any = None,
    precision: Precision | None = None,
    **batch: Any,
) -> bool:
    """Save a call for `kvgate replay`, with only the pages that it uses. Returns whether it did.

    The arguments are those of `assert_close`. `sequences` picks some of the batch. With
    `only_if_wrong`, nothing is saved unless the judge fails the output; if the batch is then too
    large to replay, the sequence that failed is saved alone.
    """
    b = batch_from(output, batch)
    if only_if_wrong:
        case = given.case_of(b)
        result = judge(*_observed(b, case, lse, precision))
        for caveat in dict.fromkeys(result.caveats):
            warnings.warn(f"kvgate: {caveat}", stacklevel=3)
        if not result.failures:
            return False
        if sequences is None and captured.too_large(case) and (row := result.failures[0].row):
            sequences = [row.seq]
    try:
        saved = captured.save(Path(path), b, sequences)
    except CannotRun as error:
        raise OSError(str(error)) from None
    if problem := captured.too_large(saved):
        warnings.warn(f"kvgate: {path} is too large to replay: {problem}", stacklevel=3)
    return True


def _observed(b: Batch, case: Case, lse: Tensor | None, precision: Precision | None) -> Observed:
    if not isinstance(precision, Precision | None):
        raise ValueError(f"precision must be a kvgate.Precision, not {precision!r}")
    if lse is not None:
        lse = checked_tensor("lse", as_tensor(lse), None, case.heads).to(b.query.device)
        if len(lse) < case.tokens:
            raise ValueError(f"lse has {len(lse):,} rows for {case.tokens:,} queries")
        lse = lse[: case.tokens]
    output = b.output[: case.tokens].contiguous()
    return Observed(given.problem_of(b, case), output, precision or Precision(), lse)
