"""Checks against a CuPy that has no double installed. tests/gpu/test_gpu_double.py runs them.

Whatever ringreduce uses of CuPy is either the real thing in the other tests, or one of the double's
replacements. So comparing those with the originals covers every name and signature.
"""

import inspect
import operator
import re
from pathlib import Path

import cupy
import pytest
from cupy_backends.cuda.libs import nvrtc

import ringreduce

import double

# Those that are not the double's own workings.
SPECIAL = re.compile("__(init|call|enter|exit|len|[gs]etitem|bool|int|float|dlpack.*|array_.*)__")


def parameters_of(real):
    """Cython gives the signature as the first line of the docstring."""
    written = re.match(r"[\w.]+\((.*)\)", real.__doc__ or "")
    if written:
        parts = re.sub(r"=[^,]*|: [^,]*", "", written[1]).split(",")
        names = [part.split()[-1] for part in parts if part.strip()]
    else:
        names = list(inspect.signature(real).parameters)
    return [name for name in names if name not in ("self", "*", "\\*")]


def assert_same_call(fake, real):
    """The fake may leave out optional parameters at the end."""
    given = inspect.signature(fake).parameters.values()
    ours = ["*" * (p.kind is p.VAR_POSITIONAL) + p.name for p in given if p.name != "self"]
    assert parameters_of(real)[: len(ours)] == ours, real


@pytest.mark.parametrize(("path", "fake"), double.REPLACEMENTS.items())
def test_a_replacement_has_the_originals_interface(path, fake):
    real = operator.attrgetter(path)(cupy)
    if not inspect.isclass(fake):
        assert_same_call(fake, real)
        return
    for name, member in vars(fake).items():
        if name.startswith("_") and not SPECIAL.fullmatch(name):
            continue
        if name == "from_external" and not hasattr(real, name):  # before CuPy 14
            assert parameters_of(cupy.cuda.ExternalStream)[0] == "ptr"
            continue
        assert hasattr(real, name)
        if name == "__init__" and path != "ndarray":
            assert_same_call(member, real)
        elif inspect.isfunction(member) and (name == "__call__" or not name.startswith("_")):
            assert_same_call(member, getattr(real, name))


def test_attributes_that_only_instances_have():
    assert hasattr(cupy.cuda.MemoryPointer, "ptr")
    assert hasattr(cupy.cuda.MemoryPointer, "device_id")
    assert cupy.cuda.Stream.null.ptr == 0
    assert "Event.ptr" in cupy.cuda.Event.__doc__


def test_the_status_codes_are_cudas():
    error = cupy.cuda.runtime.CUDARuntimeError
    assert "cudaErrorNotReady" in str(error(double.streams.NOT_READY))
    assert "cudaErrorLaunchFailure" in str(error(double.streams.LAUNCH_FAILURE))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_the_kernels_compile(architecture):
    source = (Path(ringreduce.__file__).parent / "gpu/kernels.cu").read_text()
    standard = "c++11" if cupy.__version__.startswith("13") else "c++17"  # as CuPy passes
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}", f"--std={standard}", "-ftz=true"])
    finally:
        assert nvrtc.getProgramLog(program).strip("\0") == ""
    assert {b"convert", b"checksum"} <= set(nvrtc.getCUBIN(program).split(b"\0"))
