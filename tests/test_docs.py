"""The manual's links resolve, its API reference is current, and the tutorial's code runs."""

import re
import runpy
import shutil

import pytest
from markdown_it import MarkdownIt

import kvgate
from tests.helpers import ROOT, needs_triton, python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
TUTORIAL = ROOT / "docs/tutorial.md"
EXAMPLE = ROOT / "examples/conch_decode.py"


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    targets = [child.attrs.get("href") or child.attrs.get("src") for child in inline]
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    parsed = tokens(page)
    titles = [parsed[i + 1].content for i, each in enumerate(parsed) if each.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def tutorial_code(language):
    return "".join(token.content for token in tokens(TUTORIAL) if token.info == language)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) - listed == set()


@needs_triton
def test_the_api_reference_is_what_make_docs_writes(capsys):
    runpy.run_path(str(ROOT / "docs/generate_api.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs/api.md").read_text(encoding="utf-8")


def test_the_tutorials_edits_add_up_to_the_example():
    added = re.findall(r"^\+(.*)", tutorial_code("diff"), flags=re.MULTILINE)
    written = {*tutorial_code("python").splitlines(), *added}
    _, _, code = EXAMPLE.read_text(encoding="utf-8").split('"""')
    assert written == {line for line in code.splitlines() if not line.startswith("#")}


@needs_triton
def test_the_tutorials_adapters_run(monkeypatch):
    if not (ROOT / ".venv/peers/conch").is_dir():
        pytest.skip("Conch is not at hand: run `make peers`")
    monkeypatch.syspath_prepend(ROOT / ".venv/peers")
    defined = {}
    exec(tutorial_code("python"), defined)
    first, finished = defined["ConchDecode"], runpy.run_path(str(EXAMPLE))["ConchDecode"]

    kvgate.check_case(first, kvgate.Case(seqs=[(1, 20)]))
    with pytest.raises(kvgate.Mismatch, match="empty-row"):
        kvgate.check_case(first, kvgate.Case(seqs=[(1, 0)]))
    kvgate.check_case(finished, kvgate.Case(seqs=[(1, 20)], page_size=32, kv_dtype="float8_e4m3fn"))


@pytest.mark.sweep
def test_the_page_on_adding_an_operation_adds_one(tmp_path, monkeypatch):
    """Each block of code on the page begins with the name of its file."""
    package, page = tmp_path / "kvgate", ROOT / "docs/adding-an-operation.md"
    shutil.copytree(ROOT / "kvgate", package)
    for code in (token.content for token in tokens(page) if token.info == "python"):
        name = code.splitlines()[0].removeprefix("# ")
        path = package / name if "/" in name else tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(code, encoding="utf-8")
    registry = package / "properties/registry.py"
    registry.write_text(re.sub(r"(FOLDERS = \([^)]*)", r'\1"add_norm",', registry.read_text()))

    monkeypatch.setattr("tests.helpers.ROOT", tmp_path)
    right = python("-m", "kvgate", "check", "norms.py:Right", "-n1", cwd=tmp_path)
    assert (right.returncode, "PASSED" in right.stdout) == (0, True), right.stdout + right.stderr
    wrong = python("-m", "kvgate", "check", "norms.py:Wrong", "-n1", "-x", cwd=tmp_path)
    assert (wrong.returncode, "cause: eps-ignored" in wrong.stdout) == (1, True), wrong.stdout
