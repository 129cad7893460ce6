"""The manual's programs run, its links lead somewhere, and the messages that it quotes exist."""

import ast
import json
import re
import shlex
import sys

import numpy as np
import pytest

from ringreduce.launch.request import flags

from gpu_jobs import gpu_environment
from jobs import ROOT, cluster_driver, environment, ringrun, run, thorough

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = sorted((ROOT / "docs/reference").glob("*.md"))


def snippets_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


# Each page's snippets together are one program. The quick ones are in `make test`.
QUICK = ["README.md", "getting-started.md", "numpy.md"]
DRIVERS = ["launching.md", "ray.md", "spark.md"]


def source_of(name):
    return "".join(snippets_of(ROOT / "docs" / name))


@pytest.mark.parametrize(
    "page",
    [(pytest.param if p.name in QUICK else thorough)(p) for p in PAGES if snippets_of(p)],
    ids=lambda page: page.name,
)
def test_its_program_prints_what_its_comments_say(page, tmp_path):
    source, env = "".join(snippets_of(page)), environment(TF_CPP_MIN_LOG_LEVEL="3")
    command = [sys.executable] if page.name in DRIVERS else [*ringrun(2), "python"]
    if page.name == "gpu.md":
        source, env = f"import on_device\n{source}", gpu_environment()
    elif page.name in ("ray.md", "spark.md"):
        command, env = cluster_driver(tmp_path)
    result = run([*command, "-c", source], env, tmp_path).succeeded()
    expected = re.findall(r"print\(.*\)  # (.*)", source)
    assert set(result.stdout.splitlines()) == set(expected) != set()
    assert "ringreduce" not in result.stderr


@pytest.mark.thorough
def test_the_checkpoint_program_resumes_after_sigterm_on_other_ranks(tmp_path):
    seed, end = "import torch; torch.manual_seed(0)\n", "print(model.weight.tolist())"
    source = seed + source_of("checkpoints.md") + end
    at_step_150 = "    if optimizer.global_step == 150 and hvd.rank(): signal.raise_signal(15)\n"
    stopped = source.replace("    scheduler.step()\n", f"    scheduler.step()\n{at_step_150}")

    def train(ranks, program):
        output = run([*ringrun(ranks), "python", "-c", program], cwd=tmp_path).succeeded().stdout
        return sorted(set(output.splitlines()))

    step, weights = train(1, source)
    (tmp_path / "checkpoint.pt").unlink()
    assert train(2, stopped)[0] == "150"
    resumed = train(3, source)
    assert resumed[0] == step == "300"
    np.testing.assert_allclose(json.loads(resumed[1]), json.loads(weights), atol=1e-5)


def test_its_ringrun_commands_are_valid():
    lines = re.findall(r"^ringrun (.*)", "".join(page.read_text() for page in PAGES), re.MULTILINE)
    parsed = [flags._parser().parse_args(shlex.split(line, comments=True)) for line in lines]
    assert {each.command[0] for each in parsed} == {"python", "ringreduce"}


@pytest.mark.thorough
def test_the_reference_is_up_to_date(tmp_path):
    env = environment(KERAS_BACKEND="tensorflow")
    run([sys.executable, "tools/reference.py", tmp_path], env).succeeded()
    written = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert {file.name: file.read_text() for file in REFERENCE} == written, "run `make docs`"


def test_the_readmes_program_is_the_example():
    assert (ROOT / "examples/fit.py").read_text().endswith(*snippets_of(ROOT / "README.md"))


@pytest.mark.parametrize(
    "page", [*PAGES, *REFERENCE, ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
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
    table = (ROOT / "docs/troubleshooting.md").read_text()
    quoted = re.findall(r"`(.*?)`", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert quoted
    assert [message for message in quoted if message not in texts] == []


def test_what_is_public_is_as_recorded():
    env = environment(KERAS_BACKEND="tensorflow")
    found = run([sys.executable, "tests/public_api.py"], env).succeeded().stdout.splitlines()
    recorded = (ROOT / "tests/public_api.txt").read_text().splitlines()
    assert sorted(set(recorded) - set(found)) == [], "programs may rely on these"
    assert sorted(set(found) - set(recorded)) == [], "to make these public, run `make public-api`"
