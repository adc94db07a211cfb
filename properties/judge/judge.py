"""Is an output within what rounding explains? Every limit comes from the case itself."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvgate.core.verdict import Error, Failure, Row
from kvgate.core.vocabulary import CENSUS_INPUTS, DENSE_INPUTS
from kvgate.properties.inputs.generated import storable
from kvgate.properties.judge.bounds import Expected, Roundoff
from kvgate.properties.memory.placed import OUTPUT_POISON
from kvgate.properties.spec.case import Case


@dataclass
class Judgement:
    failures: list[Failure] = field(default_factory=list)
    margins: dict[str, float] = field(default_factory=dict)
    conclusive: bool = True
    error: Error | None = None


def hard_limit(case: Case, expected: Expected) -> Tensor:
    """The error that no sound kernel exceeds, by chance or otherwise."""
    limit = expected.worst_case
    if case.inputs in CENSUS_INPUTS and not case.alibi:
        # A quarter of one key. Rows that see no key of their own class have no such unit.
        quarter = 0.25 * expected.top_weight * storable(1, case.value_scale)
        limit = torch.where(expected.top_logit == 0, torch.minimum(limit, quarter), limit)
    return torch.where(expected.top_logit == -torch.inf, 0, limit)


def row_of(case: Case, token: int, head: int) -> Row:
    for seq, (queries, _) in enumerate(case.seqs):
        if token < queries:
            return Row(seq, token, head)
        token -= queries
    raise IndexError(token)


def name_row(case: Case, row: Row) -> str:
    queries, keys = case.seqs[row.seq]
    placed = keys and case.attn_type != "encoder_decoder"
    position = f" (position {keys - queries + row.query:,})" if placed else ""
    return f"sequence {row.seq}, query {row.query}{position}, head {row.head}"


def excess(got: Tensor, wanted: Tensor, limit: Tensor) -> Tensor:
    """Error over limit: 0 where they are equal, infinite where `got` is not a number."""
    ratio = ((got - wanted).abs() / limit).nan_to_num(torch.inf, torch.inf)
    return torch.where(got == wanted, 0, ratio)


def worst_element(case: Case, ratio: Tensor) -> tuple[Row, tuple[int, int, int]]:
    token, head, channel = (int(i) for i in torch.unravel_index(ratio.argmax(), ratio.shape))
    return row_of(case, token, head), (token, head, channel)


def judge_output(case: Case, output: Tensor, expected: Expected, r: Roundoff) -> Judgement:
    limit = hard_limit(case, expected)
    # If all zeros would pass, only rows that must be zero have been checked.
    counted = (expected.output == 0).all() & (case.inputs in CENSUS_INPUTS)  # the keys cancel
    result = Judgement(
        conclusive=bool(((expected.output.abs() > limit) | (limit == 0)).any() | counted)
    )
    ratio = excess(output, expected.output, limit)
    result.margins["census" if case.inputs in CENSUS_INPUTS else "worst case"] = float(ratio.max())
    unwritten = (output == OUTPUT_POISON).any()
    if ratio.max() > 1 or unwritten:
        ratio = (output == OUTPUT_POISON).double() if unwritten else ratio
        result.failures.append(_element_failure(case, output, expected, limit, ratio))
    elif case.inputs in DENSE_INPUTS and not case.fp8_output and (expected.top_weight > 0).any():
        _judge_statistics(case, output, expected, r, result)
    return result


def _element_failure(
    case: Case, output: Tensor, expected: Expected, limit: Tensor, ratio: Tensor
) -> Failure:
    row, at = worst_element(case, ratio)
    got, where = float(output[at]), f"{name_row(case, row)}, channel {at[2]}"
    if got == OUTPUT_POISON:
        return Failure("unwritten-output", f"{where} was never written", row=row)
    code = "wrong-output" if output[at].isfinite() else "non-finite-output"
    wanted = f"{float(expected.output[at]):.5g} ± {float(limit[at]):.2g}"
    return Failure(code, f"{where} is {got:.5g}, not {wanted}", row=row)


def _judge_statistics(
    case: Case, output: Tensor, expected: Expected, r: Roundoff, result: Judgement
) -> None:
    """Dense inputs have independent rounding errors, which allows far tighter limits."""
    live = expected.top_weight[..., 0] > 0
    error, o, slope = (output - expected.output)[live], expected.output[live], expected.slope[live]
    tau = (expected.sigma**2 + expected.bias**2 / 3).sqrt()[live]
    element = excess(output, expected.output, expected.bias + 6 * expected.sigma)
    row, _ = worst_element(case, element)
    # The errors of a row are correlated, so it is rows that count as samples.
    rms = float((error / tau).square().mean().sqrt())
    tests = {
        "element": (float(element.max()), f"{name_row(case, row)} is off by more than 6 sigma"),
        "aggregate": (
            rms / (1 + len(error) ** -0.5),
            f"the error is {rms:.2g} times what rounding explains, over the whole output",
        ),
    }

    if case.softcap is None:
        # Fit error = alpha * o + beta * slope: a wrong scale of V, and of the scores.
        design = torch.stack([o / tau, slope / tau], -1)
        normal = design.flatten(0, 1).T @ design.flatten(0, 1)
        inverse = torch.linalg.inv(
            normal + torch.eye(2, dtype=normal.dtype) * (1e-9 * normal.trace() + 1)
        )
        influence = design @ inverse
        fit = (influence * (error / tau)[..., None]).sum((0, 1))
        # A weight's rounding moves its whole row at once, so its effects add up within the row.
        coherent = (
            (influence * (o / tau)[..., None]).sum(1) * r.weights * expected.concentration[live]
        )
        deviation = (influence.square().sum((0, 1)) + coherent.square().sum(0) / 3).sqrt()
        u = max(r.output, r.scores, min(r.query, 2.0**-8))
        for index, what in enumerate(("output", "softmax scale")):
            allowed = 1.5 * u + r.cache + 4 * float(deviation[index])
            message = f"the {what} is off by a factor of {1 + float(fit[index]):.4f}"
            tests[f"{what} factor"] = abs(float(fit[index])) / allowed, message

    default = r.weights == r.query == r.output > 2.0**-20 and not r.cache and not r.scores
    if case.inputs == "mean_v" and default and not case.features and case.max_seq_len <= 2048:
        # Beyond that length, tensor cores' own sums lean toward zero.
        lean = float((error * o.sign()).sum() / (r.output * o.abs().sum()))
        rows = o.abs().sum(-1, keepdim=True) * expected.concentration[live]
        deviation = ((rows.square().sum() + 2 * o.square().sum()) / 3).sqrt() / o.abs().sum()
        message = f"outputs are not rounded to nearest: their size is off by {lean:+.2f} roundoffs"
        tests["truncation"] = abs(lean) / (0.4 + 3 * float(deviation)), message

    result.margins |= {name: margin for name, (margin, _) in tests.items()}
    failed = [message for margin, message in tests.values() if not margin <= 1]
    if failed:
        result.failures.append(Failure("imprecise-output", failed[-1], row=row, statistical=True))


def judge_lse(case: Case, lse: Tensor, truth: Tensor, limit: Tensor) -> Judgement:
    ratio = excess(lse[..., None], truth, limit)
    result = Judgement(margins={"lse": float(ratio.max())})
    if ratio.max() > 1:
        row, at = worst_element(case, ratio)
        wanted = f"{float(truth[at]):.6g} ± {float(limit[at]):.2g}"
        message = f"the LSE of {name_row(case, row)} is {float(lse[at[:2]]):.6g}, not {wanted}"
        result.failures.append(Failure("wrong-lse", message, row=row))
    return result
