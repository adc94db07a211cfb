"""A finding in plain text, for a terminal and for pytest alike."""

import json
import shlex

from kvgate.core.verdict import SYMPTOMS, Failure
from kvgate.core.vocabulary import EXTRAS
from kvgate.properties.spec import casefile
from kvgate.properties.spec.case import Case
from kvgate.runner.protocol import DEFAULT_TIMEOUT
from kvgate.runner.result import Finding, Result


def count(number: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("ry") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def layer(case: Case) -> str:
    parts = [
        case.attn_type,
        case.dtype,
        case.quantized and f"{case.kv_dtype} cache (scales {case.k_scale:g}, {case.value_scale:g})",
        case.layout,
        case.paged and f"page {case.page_size}",
        f"heads {case.heads}/{case.kv_heads}/{case.head_size}",
        case.value_size and f"V size {case.value_size}",
        case.chunk and f"chunk {case.chunk}",
        *(name for name in EXTRAS if name in case.features - {"uneven_heads", "chunked_local"}),
        case.property == "rope_write" and f"{case.rope_style} on {case.rotary_size or 'all'}",
        "non_causal" in case.features and "non-causal",
        case.window and f"window {case.window}",
        case.softcap and f"softcap {case.softcap:g}",
        case.alibi and "ALiBi",
        case.sinks and "sinks",
        case.scale and f"scale {case.scale:g}",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def step(case: Case) -> str:
    shown = [f"{count(q, 'query')} on {count(n, 'key')}" for q, n in case.seqs[:4]]
    if len(case.seqs) > 4:
        shown.append(f"... ({count(len(case.seqs), 'sequence')})")
    extras = [count(case.padding, "padding row")] * bool(case.padding) + list(case.hazards)
    return "; ".join(
        [", ".join(case.script) or " + ".join(shown), f"{case.inputs} inputs", *extras]
    )


def replay_command(result: Result, finding: Finding) -> str:
    words = ["kvgate", "replay", result.target, finding.file]
    if result.profile == "verify" or SYMPTOMS[finding.failure.code] in ("compile", "shared"):
        return f"case: {finding.file}"
    return shlex.join(words + replay_options(result))


def replay_options(result: Result) -> list[str]:
    """The options without which a failure might not come back."""
    words = ["--source", result.source] if result.source else []
    if result.strict:
        words.append("--strict")
    if result.timeout not in (None, DEFAULT_TIMEOUT):
        words += ["--timeout", f"{result.timeout:g}"]
    if result.asked_device != "auto":
        words += ["--device", result.asked_device]
    return words


def first_sight(finding: Finding) -> list[str]:
    """A failure as it was seen, with all that is needed to run it again."""
    case, failure = finding.case, finding.failure
    seen = f"failed: {case.property}   {layer(case)}"
    said = f"  {failure.code}: {_where(failure)}{failure.message.splitlines()[0]}"
    return [seen, printable(said), f"  {_case(finding)}"]


def _case(finding: Finding) -> str:
    """The content of a case file, on one line."""
    fields = {"version": casefile.VERSION} | casefile.fields_of(finding.case)
    return f"case: {json.dumps(fields)}"


def _where(failure: Failure) -> str:
    return f"{failure.location}: " if failure.location else ""


def verdict(result: Result) -> tuple[str, str]:
    """One word, and what goes after it."""
    if result.error is not None:
        return "ERROR", printable(f"{result.target}: {result.error}")
    reasons = [count(len(result.findings), "distinct failure")] * bool(result.findings)
    reasons += [section.title.lower() for section in result.sections if section.fails]
    ran = f"{count(result.cases, 'case')} on {result.device}, {result.seconds:.0f} s"
    summary = f"{result.target}: {' and '.join(reasons)}{' in ' * bool(reasons)}{ran}"
    return "PASSED" if result.passed else "FAILED", printable(summary)


def lines(result: Result, finding: Finding) -> list[str]:
    """The first is the headline, without its FAIL."""
    case, failure, original = finding.case, finding.failure, finding.original
    size = step(case)
    if original and original != case:
        before = f"{count(len(original.seqs), 'sequence')} / {count(original.keys, 'key')}"
        before = count(len(original.script), "line") if original.script else before
        size += f"  (shrunk from {before})"
    body = [
        size,
        *f"{failure.code}: {_where(failure)}{failure.message}".splitlines(),
        *finding.diagnosis.lines,
    ]
    if finding.diagnosis.cause != failure.code:
        body.append(f"cause: {finding.diagnosis.cause or 'not known'}")
    if finding.cures:
        body.append("passes " + "; ".join(finding.cures))
    if finding.occurrences > 1:
        body.append(f"{count(finding.occurrences, 'case')} failed alike")
    body += [*finding.remarks, replay_command(result, finding) if finding.file else _case(finding)]
    return [f"{case.property}   {layer(case)}", *(f"  {printable(line)}" for line in body)]


def limits(result: Result) -> list[str]:
    """Whatever was skipped, assumed or only interpreted."""
    skipped: dict[str, list[str]] = {}
    for name, reason in result.skipped.items():
        skipped.setdefault(reason, []).append(name)
    notes = [
        *([f"stopped early: {result.stopped}"] if result.stopped and not result.error else []),
        *(f"not checked: {what}" for what in result.unchecked if what != result.error),
        *(f"skipped {', '.join(names)}: {reason}" for reason, names in skipped.items()),
        *(
            f"refused {count(n, 'case')}: {reason}"
            for reason, n in list(result.refused.items())[:8]
        ),
        *(
            f"inconclusive, {count(n, 'case')}: {reason}"
            for reason, n in result.inconclusive.items()
        ),
        *[f"assumed, so not tested (see --strict): {', '.join(result.assumed)}"]
        * bool(result.assumed),
        *(
            f"known, {count(each.occurrences, 'case')}: {each.failure.code}; {layer(each.case)}"
            + "".join(f"; {remark}" for remark in each.remarks)
            for each in result.known
        ),
        *(f"a known failure no longer fails: {entry}" for entry in result.stale),
        *(["only shard {} of {} was run".format(*result.shard)] if result.shard else []),
        *result.caveats,
    ]
    return [printable(note) for note in notes]


def printable(text: str) -> str:
    """A kernel's own words must not drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
