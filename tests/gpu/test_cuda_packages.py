"""What to install beside a framework. The packages here are only their metadata."""

import sys

import pytest

from ringreduce.core.tensors import cuda_packages

from jobs import ROOT


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, *requirements):
        folder = tmp_path / f"{name.replace('-', '_')}-1.0.dist-info"
        folder.mkdir()
        lines = [f"Name: {name}", "Version: 1.0", *(f"Requires-Dist: {r}" for r in requirements)]
        (folder / "METADATA").write_text("\n".join(lines))

    def torch(cuda, *requirements):
        install("torch", *requirements)
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch/__init__.py").write_text("raise RuntimeError('imported')")
        (tmp_path / "torch/version.py").write_text(f"cuda = {cuda!r}")

    install.torch = torch
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(
        sys, "path", [str(tmp_path), *(p for p in sys.path if "-packages" not in p)]
    )
    return install


def test_without_a_framework_cuda_comes_from_pip(install):
    install.torch(None)
    install("cupy-cuda12x")
    assert '"cupy-cuda13x[ctk]" nvidia-nccl-cu13' in cuda_packages.get_cupy()
    assert "pip install nvidia-nccl-cu12`" in cuda_packages.get_nccl()
    assert cuda_packages.conflict() is None


@pytest.mark.parametrize("cuda", [12, 13])
def test_the_advice_follows_torch(install, cuda):
    install.torch(f"{cuda}.0", f'nvidia-nccl-cu{cuda}==2.27.3; platform_system == "Linux"')
    assert f'pip install "ringreduce[cuda{cuda}]"`' in cuda_packages.get_cupy()
    assert f'pip install "nvidia-nccl-cu{cuda}==2.27.3"`' in cuda_packages.get_nccl()


@pytest.mark.parametrize(
    ("package", "requirement", "shown"),
    [
        (
            "tensorflow",
            'nvidia-nccl-cu12<3.0,>=2.25.1; extra == "and-cuda"',
            "TensorFlow for CUDA 12",
        ),
        ("jax-cuda13-plugin", 'nvidia-nccl-cu13>=2.27.7; extra == "with-cuda"', "JAX for CUDA 13"),
    ],
)
def test_the_advice_follows_the_others(install, package, requirement, shown):
    install(package, "numpy", requirement)
    assert list(map(str, cuda_packages.frameworks())) == [shown]
    assert f"ringreduce[cuda{shown[-2:]}]" in cuda_packages.get_cupy()


def test_conflicts(install):
    install.torch("12.8")
    install("cupy-cuda13x")
    problem, fix = cuda_packages.conflict()
    assert problem == "CuPy for CUDA 13 does not suit PyTorch for CUDA 12"
    assert "uninstall cupy-cuda13x" in fix
    assert "ringreduce[cuda12]" in fix
    install("nvidia-nccl-cu12")
    install("nvidia-nccl-cu13")
    assert "overwritten" in cuda_packages.conflict()[0]


def test_no_extra_brings_nccl_or_cuda_libraries():
    extras = (ROOT / "pyproject.toml").read_text().partition("[dependency-groups]")[0]
    assert "cupy-cuda13x" in extras
    assert "nvidia-" not in extras
    assert "[ctk]" not in extras
