"""The shape of the source. `make lint` checks the direction of Python's imports."""

import ast
import graphlib
import re
from collections import Counter, defaultdict

import grimp

from jobs import ROOT

PYTHON = sorted((ROOT / "ringreduce").rglob("*.py"))
NATIVE = sorted(path for path in (ROOT / "csrc").rglob("*") if path.suffix in (".h", ".cpp"))


def test_no_folder_has_more_than_15_source_files():
    counts = Counter(path.parent for path in [*PYTHON, *NATIVE, *ROOT.glob("ringreduce/**/*.cu")])
    assert {str(folder): count for folder, count in counts.items() if count > 15} == {}


def test_no_modules_import_each_other_in_a_circle():
    """This also covers the imports that the linter is told to allow."""
    graph = grimp.build_graph("ringreduce", cache_dir=None)

    def imported_by(module):
        for other in graph.find_modules_directly_imported_by(module):
            # The graph lacks the native module, and takes its imports for the package's.
            lines = graph.get_import_details(importer=module, imported=other)
            if any("_native" not in line["line_contents"] for line in lines):
                yield other

    imports = {module: set(imported_by(module)) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


def test_no_native_folders_include_each_other_in_a_circle():
    includes = defaultdict(set)
    for path in NATIVE:
        folders = set(re.findall(r'#include "(\w+)/', path.read_text()))
        includes[path.parent.name] |= folders - {path.parent.name}
    assert list(graphlib.TopologicalSorter(includes).static_order())[-1] == "csrc"


def test_a_class_name_means_one_thing():
    names = [
        node.name
        for path in PYTHON
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]
    repeated = {name for name, count in Counter(names).items() if count > 1}
    by_front_end = {"Compression", "DistributedOptimizer", "ElasticSampler"}
    assert repeated == by_front_end | {"BestModelCheckpoint", "SyncBatchNormalization"}


def test_only_the_policy_ends_the_process():
    enders = r"_native\.(Watchdog|CallGuard|end_\w+|abort_job_at_exit)"
    files = {path for path in PYTHON if re.search(enders, path.read_text())}
    assert {str(path.relative_to(ROOT / "ringreduce/core")) for path in files} == {
        "process/ending.py",
        "process/launched.py",
    }


def test_the_architecture_page_has_a_line_for_each_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    folders = {str(path.parent.relative_to(ROOT)) for path in PYTHON + NATIVE}
    listed = set(re.findall(r"^\| `(\S+)/` \|", page, re.MULTILINE))
    assert listed == folders - {"ringreduce/launch/rank/as_horovod/horovod"}
