"""Loops as people write them for one process, each against one process on the joined batch."""

import contextlib
import functools

import hypothesis.strategies as st
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ringreduce.torch as hvd

from support import RANK, SIZE, for_all, several_ranks
from torch_support import (
    DEVICE,
    assert_close,
    assert_same_everywhere,
    backward,
    loss_of,
    perceptron,
    plain_loop,
    sgd,
    train_both,
    weight,
)

pytestmark = pytest.mark.usefixtures("when_sent")


def test_a_hundred_steps():
    assert train_both(perceptron, plain_loop, steps=101).global_step == 101


@several_ranks
def test_buckets_leave_while_backward_runs(when_sent):
    seen = []

    def loop(model, optimizer, batch):
        batch = batch.clone().requires_grad_()
        if isinstance(optimizer, hvd.DistributedOptimizer):
            batch.register_hook(lambda _: seen.append(optimizer._stepper.sent.bit_count()))
        plain_loop(model, optimizer, batch)

    train_both(perceptron, loop)
    assert seen[-1] >= 3 if when_sent == "bucket by bucket" else seen[-1] == 0


def test_clipping_and_clearing_in_place():
    def loop(model, optimizer, batch):
        model.zero_grad(set_to_none=False)
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    train_both(perceptron, loop)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_and_autocast(fused):
    scalers = {}

    def loop(model, optimizer, batch):
        scaler = scalers.setdefault(model, torch.amp.GradScaler(DEVICE, growth_interval=2))
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    train_both(perceptron, loop, lambda p: torch.optim.SGD(p, 0.1, fused=fused), tolerance=3e-3)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("local", ["---", "LL-", "-L-", "-LL"])
def test_several_passes_count_once_each(local, op):
    def loop(model, optimizer, batch):
        ours = isinstance(optimizer, hvd.DistributedOptimizer)
        optimizer.zero_grad()
        for index, mark in enumerate(local):
            with optimizer.no_sync() if ours and mark == "L" else contextlib.nullcontext():
                (loss_of(model, batch * index) / (SIZE if ours and op == hvd.Sum else 1)).backward()
        optimizer.step()

    train_both(perceptron, loop, op=op)


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.Adam,
        functools.partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
    ],
)
def test_closures(make):
    losses = []

    def loop(model, optimizer, batch):
        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            return loss

        losses.append(optimizer.step(closure).item())

    assert train_both(perceptron, loop, make, steps=2, tolerance=1e-4).global_step == 2
    assert losses[:2] == pytest.approx(losses[2:], abs=1e-5)


@several_ranks
def test_several_optimizers_over_one_graph_that_differs_between_ranks():
    a, b = weight(), weight()
    first, second = sgd([a]), sgd([b])
    for _ in range(3):
        backward(*[(a, SIZE), (b, SIZE)][: 1 + (RANK > 0)][:: -1 if RANK % 2 else 1])
        assert (a.grad.item(), b.grad.item()) == (SIZE, SIZE - 1)
        for opt in (first, second):
            opt.step()
            opt.zero_grad()
    assert (a.item(), b.item()) == (-3 * SIZE, 3 - 3 * SIZE)


class Odd(nn.Module):
    """Has tied, frozen and unused parameters, and two whose gradients autograd makes one tensor."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(6, 6) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.left, self.right = weight(*[0.1] * 6), weight(*[0.2] * 6)
        self.run = lambda layer, x: layer(x)
        if reentrant is not None:
            self.run = functools.partial(checkpoint, use_reentrant=reentrant)

    def forward(self, x):
        x = self.frozen(x).requires_grad_()
        x = self.run(self.tied, self.run(self.first, x).tanh())
        shift = self.first.bias.tanh()[None] + self.left[None] + self.right[None]
        return self.run(lambda y: self.run(self.first, y.sin()), x + shift)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")  # when nested
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_odd_parameters_and_activation_checkpointing(reentrant):
    def loop(model, optimizer, batch):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if isinstance(optimizer, hvd.DistributedOptimizer):  # The nested passes count as one.
            assert optimizer._stepper.pass_schedule.events == optimizer.global_step + 1
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    train_both(lambda: Odd(reentrant), loop)


def test_a_gradient_penalty_and_chosen_inputs():
    def loop(model, optimizer, batch):
        optimizer.zero_grad()
        loss_of(model, batch).backward(inputs=list(model[0].parameters()))
        batch = batch.clone().requires_grad_()
        slope, _ = torch.autograd.grad(
            model(batch).sum(), [batch, model[0].bias], create_graph=True
        )
        slope.square().mean().backward()
        optimizer.step()

    train_both(perceptron, loop)


def test_channels_last():
    def make():
        model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Tanh(), nn.Conv2d(4, 2, 2))
        return model.to(memory_format=torch.channels_last)

    optimizer = train_both(make, plain_loop, shape=(3, 4, 4))
    grad = optimizer.param_groups[0]["params"][0].grad
    assert grad.is_contiguous(memory_format=torch.channels_last)


@several_ranks
@pytest.mark.parametrize(
    ("options", "gradient", "average"),
    [
        ({}, 1 + 2**-9 + 2**-12, 1 + 2**-9 + 2**-12),
        # Each kind of compression keeps only as many bits as its type has.
        ({"compression": hvd.Compression.fp16}, 1 + 2**-9 + 2**-12, 1 + 2**-9),
        ({"compression": hvd.Compression.bf16}, 1 + 2**-9 + 2**-12, 1),
        # The factor divides before the compression, and multiplies after it.
        ({"compression": hvd.Compression.fp16}, 2**17, float("inf")),
        ({"compression": hvd.Compression.fp16, "gradient_predivide_factor": 4}, 2**17, 2**17),
        ({"op": hvd.Sum}, 3, 3 * SIZE),
        # Horovod's ways to fuse gradients are accepted, and change no bit.
        ({"groups": 2}, 1 + 2**-12, 1 + 2**-12),
        ({"num_groups": 2}, 1 + 2**-12, 1 + 2**-12),
    ],
    ids=str,
)
def test_horovods_options(options, gradient, average):
    w, v = (nn.Parameter(torch.zeros(20_000)) for _ in "wv")  # A GPU compresses only long tensors.
    opt = sgd([w, v], **options)
    (gradient * (w - v)).sum().backward()
    opt.step()
    assert (w.unique().item(), v.unique().item()) == (-average, average)


@several_ranks
@pytest.mark.parametrize("as_dense", [False, True])
def test_horovods_option_for_sparse_gradients(as_dense):
    """Rows that travel as such are gathered, so the ranks' equal rows stand side by side."""
    table = nn.Embedding.from_pretrained(torch.zeros(1, 2), freeze=False, sparse=True)
    opt = sgd(table.parameters(), op=hvd.Sum, sparse_as_dense=as_dense)
    table(torch.tensor([0])).sum().backward()
    assert table.weight.grad._nnz() == (1 if as_dense else SIZE)
    opt.step()
    assert table.weight.tolist() == [[-SIZE] * 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_parameters_do_not_overflow(dtype):
    w = nn.Parameter(torch.zeros(2, dtype=dtype))
    opt = sgd([w])
    for samples in (None, RANK + 1):
        opt.zero_grad()
        if samples:
            opt.set_samples(samples)
        backward((w, 49152))
        assert_close(w.grad, [49152] * 2, 0.01)


def test_a_backward_pass_that_raises_can_be_tried_again():
    def fail(_):
        raise MemoryError

    def loop(model, optimizer, batch):
        broken = batch.clone().requires_grad_()
        broken.register_hook(fail)
        with pytest.raises(MemoryError):
            loss_of(model, broken).backward()
        model.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()

    train_both(perceptron, loop)


def test_any_sequence_of_passes():
    """In a pass, each rank reaches its own choice of parameters with its own number of samples."""
    reached = st.lists(st.sets(st.integers(0, 2), min_size=1), min_size=SIZE, max_size=SIZE)
    sizes = st.lists(st.integers(1, 3), min_size=SIZE, max_size=SIZE)
    one_pass = st.tuples(reached, sizes, st.booleans())
    # With "idle", the last rank runs no pass and only steps.
    ending = st.sampled_from(["step", "idle", "replace", "no step"])
    clearing = st.sampled_from(["optimizer", "optimizer in place", "model", "model in place"])
    window = st.tuples(st.lists(one_pass, min_size=1, max_size=4), clearing, ending)
    modes = st.sampled_from(["Average", "Sum", "samples"])

    def check(example):
        mode, passes_per_step, windows = example
        model = nn.ParameterList(weight() for _ in range(3))
        op = hvd.Sum if mode == "Sum" else hvd.Average
        opt = sgd(model.parameters(), op=op, backward_passes_per_step=passes_per_step)
        expected = torch.zeros(3)
        for passes, clear, ending in windows:
            sums, count = torch.zeros(3), 0
            for number, (used, samples, local) in enumerate(passes):
                active = range(max(1, SIZE - (ending == "idle")))
                if mode == "samples" and RANK in active:
                    opt.set_samples(samples[RANK])
                with opt.no_sync() if local else contextlib.nullcontext():
                    if RANK in active:
                        backward(*[(model[i], 1 + i + RANK + number) for i in sorted(used[RANK])])
                for rank in active:
                    share = samples[rank] if mode == "samples" else 1
                    count += share
                    for i in used[rank]:
                        sums[i] += share * (1 + i + rank + number)
            if ending == "replace" and model[0].grad is not None:
                model[0].grad = model[0].grad.clone()
            if ending != "no step":
                opt.step()
                expected -= sums / {"Average": SIZE, "Sum": 1, "samples": count}[mode]
            owner = opt if "optimizer" in clear else model
            owner.zero_grad(set_to_none="in place" not in clear)
        result = torch.stack(list(model))
        assert_same_everywhere([result])
        assert_close(result, expected)

    for_all(
        st.tuples(modes, st.integers(1, 3), st.lists(window, min_size=1, max_size=3)), check, 200
    )
