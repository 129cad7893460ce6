"""The manual's programs run, its links lead somewhere, and the messages that it quotes exist."""

import ast
import re
import sys

import pytest

from jobs import ROOT, environment, ringrun, run, thorough

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/getting-started.md", thorough("docs/elastic.md")]
)
def test_its_programs_print_what_their_comments_say(page):
    assert snippets_of(ROOT / page)
    for source in snippets_of(ROOT / page):
        expected = re.findall(r"print\(.*\)  # (.*)", source)
        result = run([*ringrun(2), "python", "-c", source]).succeeded()
        assert set(result.stdout.splitlines()) == set(expected) != set()
        assert result.stderr == ""


def test_the_readmes_program_is_the_example():
    assert (ROOT / "examples/fit.py").read_text().endswith(*snippets_of(ROOT / "README.md"))


def test_every_snippet_is_python():
    assert [ast.parse(source) for page in PAGES for source in snippets_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in prose_of(PAGES[0])] == []


def test_the_messages_that_it_explains_exist():
    trees = (ast.parse(file.read_text()) for file in (ROOT / "ringreduce").rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = "\n".join(str(node.value) for node in nodes)
    table = (ROOT / "docs/troubleshooting.md").read_text().split("\n## ")[1]
    quoted = re.findall(r"`(.*?)`", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert quoted
    assert [message for message in quoted if message not in texts] == []


def test_what_is_public_is_as_recorded():
    env = environment(KERAS_BACKEND="tensorflow")
    found = run([sys.executable, "tests/public_api.py"], env).succeeded().stdout.splitlines()
    recorded = (ROOT / "tests/public_api.txt").read_text().splitlines()
    assert sorted(set(recorded) - set(found)) == [], "programs may rely on these"
    assert sorted(set(found) - set(recorded)) == [], "to make these public, run `make public-api`"
