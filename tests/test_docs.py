"""Runs every Python example in the README and the manual, a page at a time."""

import doctest
import re
from pathlib import Path

import jax
import pytest

from tests.support import quick_if

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```(python|pycon)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        quick_if(p.stem not in ("instructions", "kernels", "probe"), p)
        for p in PAGES
        if EXAMPLE.search(p.read_text())
    ],
    ids=lambda page: page.name,
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for kind, text in EXAMPLE.findall(page.read_text()):
            if kind == "python":
                exec(text, names)
                continue
            test = doctest.DocTestParser().get_doctest(text, names, page.name, str(page), 0)
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
            assert runner.run(test, clear_globs=False).failed == 0
            names = test.globs


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def test_links_lead_somewhere():
    pages = {page: anchors(page) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}
    for page in pages:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = (page.parent / (file or page.name)).resolve()
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in pages[target], f"{page.name}: {file}#{anchor}"


def test_the_readme_and_the_site_list_every_page():
    readme, index = ((ROOT / name).read_text() for name in ("README.md", "docs/index.md"))
    for name in {page.stem for page in PAGES} - {"README", "index"}:
        assert f"(docs/{name}.md) |" in readme and f"\n{name}\n" in index, name
