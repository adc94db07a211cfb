"""A result as JUnit XML: a test for each property, and one for each distinct failure."""

from xml.etree import ElementTree

from kvgate.reports import findings, tables
from kvgate.reports.findings import printable
from kvgate.runner.result import Result


def render(result: Result) -> str:
    root, target = ElementTree.Element("testsuites"), printable(result.target)
    suite = ElementTree.SubElement(root, "testsuite", name="kvgate", time=str(result.seconds))

    def add_test(name: str, outcome: str | None = None, lines: list[str] | None = None) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=target, name=printable(name))
        if outcome and lines:
            ElementTree.SubElement(case, outcome, message=lines[0]).text = "\n".join(lines)

    failed = {finding.case.property for finding in result.findings}
    for name, tally in result.properties.items():
        if name not in failed and name not in result.skipped:
            lines = [f"{tally.failed} cases failed; the findings are under other properties"]
            add_test(name, "failure" if tally.failed and result.findings else None, lines)
    for name, reason in result.skipped.items():
        add_test(name, "skipped", [printable(reason)])
    for number, finding in enumerate(result.findings, 1):
        name = f"{finding.case.property} {number}: {finding.name}"
        add_test(name, "failure", findings.lines(result, finding))
    for section in tables.added(result):
        if section.fails:
            add_test(section.title, "failure", [": ".join(row) for row in section.rows])
    if result.left_out:
        add_test("the whole gate", "skipped", [findings.left_out(result)])
    if result.error or not len(suite):
        add_test("the run", "error" if result.error else None, [printable(result.error or "")])

    suite.set("tests", str(len(suite)))
    for total, outcome in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{outcome}"))))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(findings.limits(result))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False) + "\n"
