"""Every format says the same, and a kernel's words stay text in each."""

import shutil
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from msgspec.json import encode

from kvgate import Case
from kvgate.core.verdict import Failure
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.diagnosis.picture import picture
from kvgate.reports import files
from kvgate.runner import result as results
from kvgate.runner.result import Finding, Result, Section
from tests.faults.in_visibility import WindowInclusive
from tests.helpers import verdict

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
        assert page.locator("svg rect").count() == 2 * 34
        assert page.locator("svg rect[class^=wrong]").count() == 2 * 14
        edge = page.locator("line.page").nth(1).bounding_box()
        cell = page.locator("svg rect", has_text="sequence 0, position 16, head 0").bounding_box()
        assert abs(edge["x"] - cell["x"]) < 3
        browser.close()
