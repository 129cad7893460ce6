"""Runs the suite in tests/torch/ranks on every rank of real jobs, and whole torch programs."""

import json
import re
import sys
import textwrap
from importlib.metadata import distribution

import pytest

from jobs import LINKS, PYTEST, ROOT, environment, ringrun, run, run_program, thorough

PRELUDE = "import torch, ringreduce.torch as hvd\nhvd.init()\n"


def run_torch(source, **variables):
    return run_program(PRELUDE + textwrap.dedent(source), **variables)


@pytest.mark.parametrize(
    ("ranks", "link", "selection"),
    [
        thorough(1, "network", "loops and not any_sequence"),
        (2, "shared memory", ""),
        thorough(3, "network", ""),
    ],
)
def test_the_suite(ranks, link, selection):
    command = ["python", *PYTEST]
    env = environment(RINGREDUCE_TIMEOUT="120", **LINKS[link])
    result = run([*ringrun(ranks), *command, "-k", selection, "tests/torch/ranks"], env).succeeded()
    result.passed_on(ranks)


@pytest.mark.thorough
def test_compiled_models_and_data_loader_workers():
    source = """
        from torch import nn
        def train(distributed):
            torch.manual_seed(0)
            norm = hvd.SyncBatchNorm if distributed else nn.BatchNorm1d
            model, data = nn.Sequential(nn.Linear(4, 4), norm(4), nn.Tanh()), torch.randn(24, 4)
            opt, options = torch.optim.SGD(model.parameters(), 0.1), {"batch_size": 8}
            if distributed:
                opt, data = hvd.DistributedOptimizer(opt), hvd.shard(data)
                options = {"batch_size": 4, "num_workers": 1}

            def step(batch):
                opt.zero_grad()
                (loss := (model(batch) - 1).square().mean()).backward()
                opt.step()
                return hvd.allreduce(loss.detach())

            step = torch.compile(step, backend="aot_eager") if distributed else step
            return [*map(step, torch.utils.data.DataLoader(data, **options)), *model.parameters()]

        torch.testing.assert_close(train(True), train(False))
    """
    run_torch(source).succeeded()


def test_a_pass_still_counts_after_shutdown_and_init():
    source = """
        w = torch.nn.Parameter(torch.ones(1))
        opt = hvd.DistributedOptimizer(torch.optim.SGD([w], 1), backward_passes_per_step=2)
        (w * hvd.rank()).sum().backward()
        hvd.shutdown()
        hvd.init()
        (w * hvd.rank()).sum().backward()
        assert w.grad.item() == 1
    """
    run_torch(source).succeeded()


def test_the_stall_message_gives_the_rule():
    source = """
        w = torch.nn.Parameter(torch.ones(1))
        opt = hvd.DistributedOptimizer(torch.optim.SGD([w], 1))
        hvd.barrier()
        w.sum().backward() if hvd.rank() == 0 else time.sleep(60)
    """
    stderr = run_torch(source, RINGREDUCE_TIMEOUT="3").failed().stderr
    rule = r"same number of backward passes outside optimizer\.no_sync\(\)"
    assert re.search(rf"StallError: .*{rule}.*rank 1 on \S+ did not make this call", stderr)


def test_as_horovod_holds_in_that_job_only(tmp_path):
    (script := tmp_path / "old.py").write_text(
        textwrap.dedent("""
            import horovod, horovod.torch as hvd, pytest, torch
            from horovod.common.exceptions import HorovodInternalError
            from horovod.torch.mpi_ops import Sum
            from horovod.torch.compression import Compressor, FP16Compressor
            assert hvd.mpi_ops.size is hvd.size and FP16Compressor is hvd.Compression.fp16
            hvd.init()
            assert hvd.allreduce(torch.ones(1), op=Sum).item() == 2
            assert HorovodInternalError is horovod.torch.HorovodInternalError
            assert hvd.mpi_enabled() and not (hvd.gloo_built() or hvd.rocm_built())
            from horovod.common.exceptions import HostsUpdatedInterrupt
            from horovod.torch.elastic.sampler import ElasticSampler
            assert ElasticSampler is hvd.elastic.ElasticSampler
            with pytest.raises(ImportError, match="horovod.mxnet"):
                import horovod.mxnet
        """)
    )
    run([*ringrun(2), "--as-horovod", "python", script]).succeeded()
    assert "No module named 'horovod'" in run([*ringrun(1), "python", script]).failed().stderr


def test_without_torch_the_import_says_what_to_install():
    source = "import sys; sys.modules['torch'] = None; import ringreduce.torch"
    assert 'pip install "ringreduce[torch]"' in run([sys.executable, "-c", source]).failed().stderr


@pytest.mark.thorough
def test_the_example_resumes_on_another_number_of_ranks(tmp_path):
    def epochs(ranks, last):
        example = [ROOT / "examples/torch_digits.py", "--checkpoint", "digits.pt", "--epochs", last]
        result = run([*ringrun(ranks), "python", *example], cwd=tmp_path).succeeded()
        assert "ringreduce:" not in result.stderr
        return re.findall(r"global step +(\d+) .* accuracy (.*)%", result.stdout)

    first, second = epochs(2, 10), epochs(3, 20)
    assert [int(step) for step, _ in first + second] == list(range(22, 441, 22))
    assert float(second[-1][1]) >= 95


@pytest.mark.thorough
def test_the_benchmark_runs():
    source = """
        from ringreduce import cli
        from ringreduce.bench import training
        training._ROUNDS = 1
        cli.main(["bench", "train", "--model", "deep", "--batch-size", "2", "--json"])
    """
    stdout = run_program(source).succeeded().stdout
    (row,) = json.loads(stdout[stdout.index("{") :])["rows"]
    assert (row["model"], row["batch"], row["wrong"]) == ("deep", 2, 0)
    assert min(row["samples_s"], row["peer_samples_s"]) > 0


def test_torchs_private_names_stand_in_one_file():
    files = [path for path in (ROOT / "ringreduce/torch").rglob("*.py") if path.stem != "internals"]
    ours = {
        name
        for path in files
        for name in re.findall(r"(?:def|class|self\.) ?(_\w+)", path.read_text())
    }
    used = {
        name for path in files for name in re.findall(r"[\w)\]]\.(_[A-Za-z]\w*)", path.read_text())
    }
    assert used - ours - {"_getframe", "_native", "_replace", "_running", "_writes"} == set()


def test_a_private_name_that_torch_has_dropped_is_named():
    source = "import torch; del torch._C._storage_Use_Count; import ringreduce.torch"
    stderr = run([sys.executable, "-c", source]).failed().stderr
    assert re.search(r"ImportError: PyTorch \S+ has no torch\._C\._storage_Use_Count", stderr)


def test_torch_declares_the_private_name_that_only_its_cuda_builds_have():
    stubs = distribution("torch").locate_file("torch/_C/__init__.pyi").read_text()
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in stubs
