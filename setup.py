"""Builds the native core. Everything else is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-DNDEBUG",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",  # nanobind needs it
    "-ffp-contract=off",  # a fused multiply-add rounds differently, and only some CPUs have one
]
if os.environ.get("RINGREDUCE_WERROR") == "1":
    FLAGS += ["-Wall", "-Wextra", "-Werror"]

NANOBIND = Path(nanobind.include_dir()).parent
for headers in (NANOBIND / "include", NANOBIND / "ext/robin_map/include", numpy.get_include()):
    FLAGS += ["-isystem", str(headers)]


class ParallelBuild(build_ext):
    """Compiles one file on each core; setuptools only does so across extensions."""

    def build_extension(self, extension: Extension) -> None:
        compile_files = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
                return list(pool.map(lambda file: compile_files([file], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "ringreduce._native",
            sources=sorted(map(str, Path("csrc").rglob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").rglob("*.h"))),
            include_dirs=["csrc"],
            libraries=["dl"],
            extra_compile_args=[*FLAGS, "-isystem", nanobind.source_dir()],
            extra_link_args=["-pthread"],
            language="c++",
        )
    ],
    cmdclass={"build_ext": ParallelBuild},
)
