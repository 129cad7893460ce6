"""The package as users get it, and the programs that they try first."""

import os
import re
import shutil
import sys
import zipfile

import pytest

from jobs import ROOT, environment, ringrun, run, thorough, torchrun


def copy_the_source(folder):
    uncompiled = shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "ringreduce", folder / "ringreduce", ignore=uncompiled)


@pytest.mark.thorough
def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    # Every other test runs the optimized build, and this is far quicker.
    compiler = tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\nexec {os.environ.get("CXX", "c++")} "$@" -O0')
    compiler.chmod(0o755)
    build = [sys.executable, "-m", "build", "--outdir", tmp_path]
    run(build, environment(CXX=str(compiler)), timeout=900).succeeded()
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = [
            "py.typed",
            "_native.pyi",
            "gpu/kernels.cu",
            "launch/rank/as_horovod/horovod/__init__.py",
        ]
        assert {f"ringreduce/{file}" for file in files} <= set(archive.namelist())

    venv = tmp_path / "a venv"
    run([sys.executable, "-m", "venv", "--without-pip", venv]).succeeded()
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run([*pip, "install", "--no-compile", wheel], timeout=900).succeeded()
    (ssh,) = venv.glob("lib/*/site-packages/ringreduce/launch/rank/startup/ringrun-ssh")
    assert os.access(ssh, os.X_OK)

    def exact_weights(*launcher):
        source = (ROOT / "examples/fit.py").read_text()
        source += "rr.rank() or print(rr.size(), w.tobytes().hex(), 'mpi4py.MPI' in sys.modules)"
        env = environment(PATH=f"{venv}/bin:/usr/bin:/bin:/usr/sbin")
        result = run([*launcher, "python", "-c", f"import sys\n{source}"], env, tmp_path)
        return re.findall(r"3 (\w{48}) (True|False)", result.succeeded().stdout)[0]

    weights, has_mpi = exact_weights(venv / "bin/ringrun", "-np", 3)
    assert has_mpi == str(bool(shutil.which("mpiexec", path="/usr/bin")))
    run([*pip, "install", "--no-compile", "torch==2.13.0"], timeout=900).succeeded()
    assert exact_weights(*torchrun(3)) == (weights, "False")
    run([*pip, "install", "--no-compile", f"{wheel}[mpich]"], timeout=900).succeeded()
    assert exact_weights(venv / "bin/ringrun", "-np", 3) == (weights, "True")

    # In a clone, the processes that it starts must not take the source for what is installed.
    script = tmp_path / "script.py"
    script.write_text("import ringreduce as rr; assert rr.run(lambda: 7, num_proc=2) == [7, 7]")
    copy_the_source(clone := tmp_path / "clone")
    for command in ([venv / "bin/ringreduce", "doctor"], [venv / "bin/python", script]):
        run(command, cwd=clone).succeeded()


@pytest.mark.parametrize("ranks", [2, thorough(4)])
def test_the_digits_example_learns(ranks):
    result = run([*ringrun(ranks), "python", "examples/digits.py"]).succeeded()
    step, accuracy = re.findall(r"global step +(\d+) .* accuracy (.*)%", result.stdout)[-1]
    readme = (ROOT / "README.md").read_text()
    stated = re.search(r"after (\d+) updates with a test accuracy of about (\d+)%", readme)
    assert step == stated[1]
    assert float(accuracy) == pytest.approx(int(stated[2]), abs=1)
    assert "Warning" not in result.stderr


def test_the_source_says_that_it_is_not_compiled(tmp_path):
    copy_the_source(tmp_path)
    # Without site-packages, where an editable install would supply the missing module.
    result = run([sys.executable, "-S", "-c", "import ringreduce"], cwd=tmp_path).failed()
    assert "from another folder, or `pip install -e .`" in result.stderr
