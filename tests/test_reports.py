"""Every format says the same, and a kernel's words stay text in each."""

import re
import shutil
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from kvgate import Case
from kvgate.core.verdict import Failure
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.diagnosis.picture import picture
from kvgate.properties.spec.casefile import encode
from kvgate.reports import files, html, markdown, terminal
from kvgate.reports.illustrate import illustrate
from kvgate.runner import result as results
from kvgate.runner.result import Finding, Result, Section
from kvgate.runner.run import Run, Settings
from kvgate.runner.workers.answers import InProcess
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.faults.in_visibility import WindowInclusive
from tests.helpers import verdict
from tests.models.test_reach import ShortWindowsAndSinks

NASTY = "<img src=x onerror=alert(1)> ``` | **b** [a](http://x) @team ]]> &lt; \x1b[2J\x00"


@pytest.fixture
def saved(tmp_path):
    case, backend = Case(window=20, kv_heads=2, seqs=((30, 30), (4, 50))), WindowInclusive()
    failure = verdict(backend, case).failures[0]
    result = Result(target=NASTY, device="cpu", profile="quick", caveats=[NASTY])
    result.record(case, verdict(backend, case))
    shown = picture(BackendUnderTest(backend, backend.capabilities), case, failure)
    result.findings = [
        Finding(case, failure, picture=shown),
        Finding(Case(), Failure("raised", NASTY)),
    ]
    result.sections = [Section("Lost capabilities", ["what"], [[NASTY]], fails=True)]
    with files.Folder(tmp_path) as folder:
        folder.save(result)
    assert encode(results.load(tmp_path / "result.json")) == encode(result)
    return tmp_path


@pytest.fixture(scope="module")
def two_faults():
    """Real models reach the fault with sinks. No rerun shows that one reaches the other."""
    backend, target = ShortWindowsAndSinks(), Target("inline")
    with Pool(workers=InProcess(BackendUnderTest(backend, backend.capabilities))) as pool:
        run = Run(pool, target, Settings(), None)
        with run.concluding():
            run.begin()
            for case in Case(window=5, kv_heads=2, seqs=[(9, 20)]), Case(sinks=True, seqs=[(3, 9)]):
                run.scheduler.add([case])
                run.work()
        illustrate(pool, target, run.result)
    return run.result


def test_each_report_opens_with_a_line_for_each_finding_the_most_reachable_first(
    two_faults, capsys
):
    terminal.show(two_faults)
    printed = capsys.readouterr().out
    assert printed.startswith("Findings")
    for report in printed, markdown.render(two_faults), html.render(two_faults):
        opening = report.partition("shrunk from")[0]
        assert re.search(r"gpt-oss.*sinks.*\n.*not settled.*window", opening), opening


def test_a_picture_shows_the_shrunk_case_and_the_row_that_the_text_names(two_faults):
    for finding in two_faults.findings:
        shown = finding.picture
        assert finding.case.tokens < finding.original.tokens
        assert (len(shown.tokens), len(shown.heads)) == (finding.case.tokens, finding.case.heads)
        named = re.search(r"sequence (\d+).*position (\d+)\), head (\d+)", finding.failure.message)
        seq, position, head = map(int, named.groups())
        assert shown.excess[shown.tokens.index((seq, position))][head] > 1


def test_junit(saved):
    suite = ElementTree.parse(saved / "junit.xml").getroot()[0]
    assert (suite.get("tests"), suite.get("failures")) == ("3", "3")
    assert "<img src=x" in suite.findall("testcase/failure")[1].text


def test_markdown(saved):
    html = MarkdownIt("commonmark").enable("table").render((saved / "summary.md").read_text())
    assert "<h2>kvgate: FAILED</h2>" in html
    assert not any(tag in html for tag in ("<img", "<a ", "<strong"))
    assert html.count("<pre>") == 2


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_in_a_browser(saved):
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(viewport={"width": 400, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((saved / "report.html").as_uri())
        assert (page.inner_text("h1"), len(requests)) == ("FAILED", 1)
        assert (page.locator("img").count(), "<img src=x" in page.inner_text("body")) == (0, True)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        # Rows from position 20 on read one key too many, in both heads.
        assert page.locator(".picture td").count() == 2 * 34
        assert page.locator(".picture td[class^=wrong]").count() == 2 * 14
        edge = page.locator("td.edge").nth(1)
        assert edge.get_attribute("title").startswith("sequence 0, position 16, head 0")
        label = page.locator("th", has_text="page 1").first
        assert abs(edge.bounding_box()["x"] - label.bounding_box()["x"]) < 3
        browser.close()
