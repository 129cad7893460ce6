"""Finds out which CUDA the installed frameworks were built for, and what to install for it.

The NCCL packages for CUDA 12 and 13 write the same file, so the wrong one would replace a
framework's own. Hence our extras install only CuPy, and the choice follows the framework.
"""

import importlib.metadata
import importlib.util
import re
import runpy
from pathlib import Path
from typing import NamedTuple

_CUDAS = (13, 12)
_NCCL = re.compile(r"nvidia-nccl-cu(\d+)[^;]*")


class CudaFramework(NamedTuple):
    name: str
    cuda: int
    nccl: str  # This is its requirement, as pip takes it.

    def __str__(self) -> str:
        return f"{self.name} for CUDA {self.cuda}"


def frameworks() -> list[CudaFramework]:
    """None is imported for this, since that takes seconds."""
    found = []
    if cuda := _cuda_of_torch():
        found.append(CudaFramework("PyTorch", cuda, _nccl_of("torch") or f"nvidia-nccl-cu{cuda}"))
    others = {"tensorflow": "TensorFlow", **{f"jax-cuda{each}-plugin": "JAX" for each in _CUDAS}}
    for package, name in others.items():
        if match := _NCCL.match(_nccl_of(package)):
            found.append(CudaFramework(name, int(match[1]), match[0]))
    return found


def get_cupy() -> str:
    if found := frameworks():
        extra = f'"ringreduce[cuda{found[0].cuda}]"'
        return f"Run `pip install {extra}`, to suit {found[0]}."
    return (
        'Run `pip install "ringreduce[cuda13]" "cupy-cuda13x[ctk]" nvidia-nccl-cu13`, '
        "with 12 for each 13 if nvidia-smi shows CUDA 12."
    )


def get_nccl() -> str:
    if found := frameworks():
        return f'Run `pip install "{found[0].nccl}"`, which is what {found[0]} asks for.'
    return f"Run `pip install nvidia-nccl-cu{(_installed('cupy-cuda{}x') or _CUDAS)[0]}`."


def conflict() -> tuple[str, str] | None:
    """Return a problem and its fix, if the installed packages are for different CUDAs."""
    found, cupys = frameworks(), _installed("cupy-cuda{}x")
    if len(_installed("nvidia-nccl-cu{}")) > 1:
        return (
            "one of nvidia-nccl-cu12 and nvidia-nccl-cu13 has overwritten the other",
            f"Uninstall both. {get_nccl()}",
        )
    if found and (odd := [cuda for cuda in cupys if cuda != found[0].cuda]):
        fix = f"Run `pip uninstall cupy-cuda{odd[0]}x`. {get_cupy()}"
        return f"CuPy for CUDA {odd[0]} does not suit {found[0]}", fix
    return None


def _cuda_of_torch() -> int:
    """Its builds from conda and in containers have no requirement that would tell."""
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return 0
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else 0


def _nccl_of(package: str) -> str:
    for distribution in importlib.metadata.distributions(name=package):
        for match in filter(None, map(_NCCL.match, distribution.requires or [])):
            return match[0].strip()
    return ""


def _installed(pattern: str) -> list[int]:
    distributions = importlib.metadata.distributions
    return [cuda for cuda in _CUDAS if list(distributions(name=pattern.format(cuda)))]
