"""The command line of `ringreduce bench`: it starts jobs, or measures within the one it is in."""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

import ringreduce as rr
from ringreduce import _native
from ringreduce.bench import measurements, model, report, straggler
from ringreduce.bench.elastic import kills
from ringreduce.bench.training import PERCEPTRONS
from ringreduce.core.bootstrap.mpi import library
from ringreduce.core.bootstrap.start import runs_without_mpi
from ringreduce.core.groups.world import world
from ringreduce.core.process.environment import HOW_TO_GET_MPI, was_launched
from ringreduce.core.tensors import cuda_packages
from ringreduce.core.tensors.compression import dtype_named
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.own_command import run_on_this_host
from ringreduce.launch.request.flags import positive_integer
from ringreduce.launch.spawn.mpiexec import find_mpiexec

_DTYPES = ["float32", "float64", "float16", "bfloat16", "int8", "int32", "int64"]
_TRANSFERS = ["broadcast", "allgather", "reducescatter", "alltoall"]
_ON_OUR_BACKEND = ("ddp", "fsdp2")
_MODELS: dict[str, tuple[str, ...]] = dict.fromkeys(
    ["torch", *_ON_OUR_BACKEND], (*PERCEPTRONS, "transformer", "resnet50")
)
_MODELS["keras"] = (*PERCEPTRONS,)
_BACKEND_CALLS = ["all_reduce", "all_gather", "reduce_scatter", "broadcast"]
_OPS = {"sum": rr.Sum, "average": rr.Average}


def add_parser(parser: argparse.ArgumentParser) -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "-np",
        "--num-proc",
        type=positive_integer,
        metavar="N",
        help="ranks to start (default: 2, or 4 for straggler and elastic)",
    )
    common.add_argument(
        "--jobs", type=positive_integer, metavar="N", help="report the median of this many jobs"
    )
    common.add_argument("--json", action="store_true", help="print JSON instead of a table")
    # MPI libraries print warnings to stdout, so a job hands its report back in a file.
    common.add_argument("--report-file", type=Path, help=argparse.SUPPRESS)
    benchmarks = parser.add_subparsers(dest="benchmark", required=True, metavar="benchmark")
    parser.set_defaults(run=_run)

    def add(name: str, description: str, **sizes: str) -> argparse.ArgumentParser:
        added = benchmarks.add_parser(
            name, parents=[common], help=description, description=description, allow_abbrev=False
        )
        for option, default in sizes.items():
            flag = f"--{option.replace('_', '-')}"
            added.add_argument(
                flag, type=_size, default=default, metavar="SIZE", help=f"default: {default}"
            )
        return added

    def add_sweep(name: str, description: str) -> argparse.ArgumentParser:
        added = add(name, description, min_bytes="4", max_bytes="256M")
        added.add_argument(
            "--factor", type=positive_integer, default=4, help="between sizes (default: 4)"
        )
        return added

    sweep = add_sweep("allreduce", "in place, beside MPI's and one plain pass over the array")
    sweep.add_argument("--dtype", choices=_DTYPES, default="float32", help="default: float32")
    sweep.add_argument("--op", choices=_OPS, default="sum", help="default: sum")
    sweep.add_argument("--gloo", action="store_true", help="beside Gloo's, in place of MPI's")
    for collective in _TRANSFERS:
        add_sweep(collective, "of float32, beside MPI's")
    calls = add_sweep("backend", "a call of torch.distributed on our backend, beside Gloo")
    calls.add_argument(
        "--call", choices=_BACKEND_CALLS, default="all_reduce", help="default: all_reduce"
    )
    add_sweep("adasum", "of float32 in place, beside our average")
    add_sweep("empty", "a pass and an allreduce on an array from empty(), beside an ordinary one")
    many = add("async", "many asynchronous allreduces, beside as many of MPI's", bytes="4K")
    many.add_argument(
        "--tensors",
        type=positive_integer,
        nargs="+",
        default=[1000, 10000],
        metavar="N",
        help="default: 1000 10000",
    )
    group = add("grouped", "many small tensors in one call, beside one of their total", bytes="4K")
    group.add_argument("--tensors", type=positive_integer, default=200, help="default: 200")
    train = add("train", "training steps, beside the framework's own way and no communication")
    train.add_argument(
        "--framework",
        choices=_MODELS,
        default="torch",
        help="torch, beside DDP (the default); keras, beside MultiWorkerMirroredStrategy; or ddp "
        "or fsdp2 on our backend, beside the same on Gloo",
    )
    train.add_argument(
        "--sharded", action="store_true", help="AdamW with sharded=True, beside torch's ZeRO"
    )
    train.add_argument("--model", choices=_MODELS["torch"], nargs="+", help="default: all")
    train.add_argument(
        "--batch-size", type=positive_integer, metavar="N", help="for each rank (default: by model)"
    )
    slow = add("straggler", "the training modes on digits, with one slow rank")
    for flag, default, meaning in [
        ("--step-ms", 10, "what a gradient takes, by sleeping"),
        ("--slowdown", 5, "how many times longer it takes on the last rank"),
        ("--rounds", 5, "runs of each mode"),
    ]:
        description = f"{meaning} (default: {default})"
        slow.add_argument(
            flag, type=positive_integer, default=default, metavar="N", help=description
        )
    lost = add("elastic", "training while workers are killed, beside torchrun's restarts")
    lost.add_argument("--model", choices=_MODELS["torch"], default="wide", help="default: wide")
    lost.add_argument("--kills", type=positive_integer, default=8, metavar="N", help="default: 8")
    lost.add_argument(
        "--period", type=positive_integer, default=10, metavar="SECONDS", help="default: 10"
    )
    for each in (sweep, group, train):
        each.add_argument(
            "--device", choices=["cpu", "cuda"], default="cpu", help="on cuda, the peers use NCCL"
        )
    add(
        "network", "an allreduce across hosts, beside MPI's and with fp16; use ringrun", bytes="64M"
    )
    guess = add("model", "a cost model's times for many hosts; under ringrun, beside measured ones")
    guess.add_argument("--hosts", type=positive_integer, nargs="+", default=[64, 256, 1024])
    for flag, default in (("--latency-us", 25), ("--gbit-s", 10)):
        guess.add_argument(
            flag, type=positive_integer, default=default, metavar="N", help=f"default: {default}"
        )
    add("memory", "the peak memory that an in-place allreduce adds to a rank", bytes="1G")


def _size(text: str) -> int:
    match = re.fullmatch(r"0*([1-9]\d*) ?(?:([KMG])I?)?B?", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"must be a size such as 512, 16K or 1G, not {text!r}")
    return int(match[1]) << 10 * " KMG".index(match[2] or " ")


def _run(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    if arguments.benchmark == "elastic":
        return _show(
            report.merge([_kill(arguments) for _ in range(arguments.jobs or 1)]), arguments
        )
    if arguments.benchmark == "model" and not was_launched():
        table = model.table(arguments.hosts, arguments.latency_us, arguments.gbit_s)
        return _show({"benchmark": "a model, not a measurement", "rows": table}, arguments)
    setup, rows = _prepare(arguments)
    if not was_launched():
        result = report.merge([_launch(arguments, argv) for _ in range(arguments.jobs or 1)])
    elif (arguments.num_proc or arguments.jobs) and not arguments.report_file:
        raise ValueError("-np and --jobs start jobs of their own. Drop them, or the launcher.")
    else:
        result = _measure(arguments.benchmark, setup, rows)
        if rr.rank() != 0:
            return 0
        if arguments.report_file:
            arguments.report_file.write_text(json.dumps(result))
            return 0
    return _show(result, arguments)


def _show(result: report.Report, arguments: argparse.Namespace) -> int:
    result = report.summarized(result)
    print(json.dumps(result, indent=2) if arguments.json else report.as_table(result))
    return int(any(row.get("wrong") for row in result["rows"]))


def _kill(arguments: argparse.Namespace) -> report.Report:
    ranks = arguments.num_proc or 4
    if was_launched() or ranks < 2 or not importlib.util.find_spec("torch"):
        raise ValueError(
            "this benchmark needs PyTorch and 2 ranks or more, and starts them itself."
        )
    rows = kills.measure(ranks, arguments.model, arguments.kills, arguments.period)
    return {"benchmark": "elastic", "model": arguments.model, "ranks": ranks, "rows": rows}


def _prepare(arguments: argparse.Namespace) -> tuple[dict[str, str], Iterator[measurements.Row]]:
    """Check the options. Nothing is measured until the rows are read."""
    if arguments.benchmark in (*_TRANSFERS, "async") and (
        runs_without_mpi() if was_launched() else not find_mpiexec(os.environ)
    ):
        raise ValueError(f"this benchmark compares with MPI. {HOW_TO_GET_MPI}")
    if arguments.benchmark == "train" and arguments.sharded:
        if arguments.framework != "torch" or arguments.device != "cpu":
            raise ValueError("--sharded is measured with torch on the CPU. Drop the other options.")
        from ringreduce.bench import torch_training

        rows = torch_training.sharded(arguments.model or ["wide"], arguments.batch_size)
        return {"peer": "DDP with ZeroRedundancyOptimizer"}, rows
    if arguments.benchmark == "train":
        return _training(
            arguments.framework, arguments.model, arguments.batch_size, arguments.device == "cuda"
        )
    if arguments.benchmark == "straggler":
        if not importlib.util.find_spec("sklearn"):
            raise ValueError('this benchmark needs `pip install "ringreduce[examples]"`.')
        return {}, straggler.measure(arguments.step_ms / 1e3, arguments.slowdown, arguments.rounds)
    on_device = _gpu_measurements() if vars(arguments).get("device") == "cuda" else measurements
    if arguments.benchmark == "grouped":
        return {}, on_device.grouped(arguments.tensors, arguments.bytes)
    if arguments.benchmark == "async":
        return {}, measurements.asynchronous(arguments.tensors, arguments.bytes)
    if arguments.benchmark == "network":
        if not was_launched():
            raise ValueError("this one needs hosts, as in: ringrun -H a,b ringreduce bench network")
        return {}, measurements.network(arguments.bytes)
    if arguments.benchmark == "model":
        return {}, model.checked(arguments.latency_us, arguments.gbit_s)
    if arguments.benchmark == "memory":
        return {}, measurements.memory(arguments.bytes)
    if arguments.factor < 2 or arguments.min_bytes > arguments.max_bytes:
        raise ValueError("--factor must be 2 or more, and --min-bytes at most --max-bytes.")
    sizes = [arguments.min_bytes]
    while sizes[-1] * arguments.factor <= arguments.max_bytes:
        sizes.append(sizes[-1] * arguments.factor)
    if arguments.benchmark == "adasum":
        return {}, measurements.adasum(sizes)
    if arguments.benchmark == "empty":
        return {}, measurements.shared_arrays(sizes)
    if arguments.benchmark == "backend":
        if not importlib.util.find_spec("torch"):
            raise ValueError('this benchmark needs `pip install "ringreduce[torch]"`.')
        from ringreduce.bench import backend

        return {"call": arguments.call}, backend.collective(arguments.call, sizes)
    if arguments.benchmark in _TRANSFERS:
        return {}, measurements.transfer(arguments.benchmark, sizes)
    try:
        dtype, op = dtype_named(arguments.dtype), _OPS[arguments.op]
    except ImportError as error:
        raise ValueError(error) from None
    if not _native.can_reduce(dtype, op):
        raise ValueError(f"{dtype} cannot be averaged in place. Choose a float type or --op sum.")
    if arguments.gloo and (arguments.device != "cpu" or not importlib.util.find_spec("torch")):
        raise ValueError('--gloo is for the CPU, and needs `pip install "ringreduce[torch]"`.')
    measure = measurements.allreduce_beside_gloo if arguments.gloo else on_device.allreduce
    return {"dtype": arguments.dtype, "op": arguments.op}, measure(sizes, dtype, op)


def _training(
    framework: str, models: list[str] | None, batch_size: int | None, on_gpu: bool
) -> tuple[dict[str, str], Iterator[measurements.Row]]:
    known = list(_MODELS[framework])
    needs = ["keras", "tensorflow"] if framework == "keras" else ["torch"]  # also pip extras
    if not set(models or known) <= set(known):
        raise ValueError(f"the models for {framework} are {' and '.join(known)}.")
    if not all(map(importlib.util.find_spec, needs)):
        raise ValueError(f'this benchmark needs `pip install "ringreduce[{",".join(needs)}]"`.')
    if on_gpu:
        if framework != "torch" or "PyTorch" not in [f.name for f in cuda_packages.frameworks()]:
            raise ValueError("--device cuda trains with PyTorch, and needs a build of it for CUDA.")
        _gpu_measurements()
    if not was_launched():  # Only the ranks need the framework, which takes seconds to import.
        return {}, iter(())
    if framework in _ON_OUR_BACKEND:
        from ringreduce.bench import backend

        rows = backend.train(models or known, batch_size, framework)
        return {"framework": framework, "peer": backend.PEER}, rows
    module = importlib.import_module(f"ringreduce.bench.{framework}_training")
    train = partial(module.train, on_gpu=True) if on_gpu else module.train
    return {"framework": framework, "peer": module.PEER}, train(models or known, batch_size)


def _gpu_measurements() -> ModuleType:
    try:
        from ringreduce.bench import on_gpu
        from ringreduce.core.tensors import cuda
    except ImportError as error:
        raise ValueError(error) from None
    if not cuda.device_count():
        raise ValueError(cuda.NO_GPU)
    return on_gpu


def _measure(name: str, setup: dict[str, str], rows: Iterator[measurements.Row]) -> report.Report:
    rr.init()
    measured = list(rows)
    route = world().gpu.route_of(world())
    return {
        "benchmark": name,
        **setup,
        "ranks": rr.size(),
        "link": route or world().link,
        "kernels": "cuda" if route else _native.instruction_set(),
        "mpi": "none" if runs_without_mpi() else library.name(),
        "jobs": 1,
        "rows": measured,
    }


def _launch(arguments: argparse.Namespace, argv: Sequence[str]) -> report.Report:
    ranks = arguments.num_proc or (4 if arguments.benchmark == "straggler" else 2)
    print(f"measuring on {ranks} ranks...", file=sys.stderr)
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "report.json")
        with contextlib.redirect_stdout(sys.stderr):
            outcome = run_on_this_host([*argv, "--report-file", str(file)], ranks)
        if outcome.status:
            raise LaunchError(f"the benchmark's job failed: {outcome.explanation}")
        result: report.Report = json.loads(file.read_text())
        return result
