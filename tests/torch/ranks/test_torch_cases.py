"""The global step, and gradients whose right values can be worked out by hand."""

import gc

import pytest
import torch
from torch import nn

import ringreduce.torch as hvd

from support import RANK, SIZE, notices, only_on, several_ranks
from torch_support import DEVICE, assert_close, assert_same_everywhere, backward, sgd, weight


@only_on(2)
@pytest.mark.parametrize(("samples", "expected"), [(None, -4), (1, -5)])
def test_uneven_numbers_of_batches(samples, expected):
    opt = sgd([w := weight()])
    for _ in range(3 + 2 * RANK):
        opt.zero_grad()
        if samples:
            opt.set_samples(samples)
        backward((w, 1))
        opt.step()
    assert opt.join() == 1
    assert (opt.global_step, w.item()) == (5, expected)


def test_one_batch_in_all():
    opt = sgd([w := weight()], lr=0.1)
    if RANK == SIZE - 1:
        opt.set_samples(1)
        backward((w, 2))
        opt.step()
    opt.join()
    assert opt.global_step == 1
    assert_close(w, -0.2)


@only_on(2)
@pytest.mark.parametrize("passes_per_step", [1, 2])
def test_a_rank_that_joins_amid_accumulation_still_counts(passes_per_step):
    opt = sgd([w := weight()], backward_passes_per_step=passes_per_step)
    for count in range(1, 4 + RANK):
        backward((w, 1))
        hvd.allreduce(torch.ones(1))
        if count % 2 == 0:
            opt.step()
            opt.zero_grad()
    opt.join()
    assert (opt.global_step, w.item(), w.grad) == (2, -3.5, None)


@several_ranks
def test_join_copies_what_it_is_given_and_training_goes_on():
    model = nn.Sequential(nn.Linear(100, 100), nn.BatchNorm1d(100))
    hvd.broadcast_parameters(model.state_dict(), 0)
    opt = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
    for _ in range(2):
        for _ in range(3 * (RANK == 0)):
            opt.zero_grad()
            model(torch.randn(4, 100)).tanh().sum().backward()
            opt.step()
            scheduler.step()
        opt.join(model, scheduler)
    assert (opt.global_step, scheduler.last_epoch) == (6, 6)
    assert opt.param_groups[0]["lr"] == 0.001 / 2**6
    assert_same_everywhere([*model.state_dict().values(), *opt.state[model[0].bias].values()])


@several_ranks
def test_a_bare_join_evens_out_the_step():
    opt = sgd([w := weight()])
    for _ in range(2 * (RANK == 0)):
        backward((w, 1))
        opt.step()
    assert hvd.join() == 0
    assert opt.global_step == 2


def test_accumulation_counts_updates():
    opt, steps = sgd([w := weight()], backward_passes_per_step=4), []
    for count in range(1, 9):
        backward((w, RANK + 1))
        assert w.grad.item() == (count % 4 * (RANK + 1) or 2 * (SIZE + 1))
        if count % 4 == 0:
            opt.step()
            opt.zero_grad()
        steps.append(opt.global_step)
    assert steps == [0, 0, 0, 1, 1, 1, 1, 2]


def test_a_step_applies_leftover_passes():
    opt = sgd([w := weight()], backward_passes_per_step=2)
    for count in [*range(1, 6)] * 2:
        backward((w, SIZE * (RANK == 0)))
        if count in (2, 4, 5):
            opt.step()
            opt.zero_grad()
    assert (opt.global_step, w.item()) == (6, -10)


@only_on(2)
def test_samples_weigh_the_ranks():
    opt = sgd([w := weight()])
    opt.set_samples([1, 3][RANK])
    backward((w, [4, 0][RANK]))
    assert w.grad.item() == 1


@several_ranks
def test_an_empty_batch_has_no_weight_and_samples_are_all_or_none():
    opt = sgd([w := weight()])
    opt.set_samples(RANK)
    backward((w, 2 if RANK else float("nan")))
    assert_close(w.grad, 2)
    opt.zero_grad()
    if RANK:
        opt.set_samples(1)
    with pytest.raises(hvd.MismatchError, match=r"rank 0 on \S+ did not call set_samples"):
        backward((w, 1))


@pytest.mark.parametrize("how", ["skip_nonfinite", "plain Adam", "fused Adam", "unscale first"])
def test_an_overflow_on_one_rank_is_skipped_on_all(how):
    w, scaled = weight(1.0), how != "skip_nonfinite"
    adam = torch.optim.Adam([w], lr=0.5, fused=how == "fused Adam")
    opt = hvd.DistributedOptimizer(adam, [("w", w)], skip_nonfinite=not scaled)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024, enabled=scaled)

    def step(grad):
        opt.zero_grad()
        scaler.scale((w * grad).sum()).backward()
        if how == "unscale first":
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()

    with notices() as logged:
        step(float("inf") if RANK == SIZE - 1 else 1)
    assert (w.item(), opt.global_step, opt.skipped_steps) == (1, 0, 1)
    assert scaler.get_scale() == (512 if scaled else 1)
    assert [f"'w' is not finite for rank {SIZE - 1}" in each for each in logged] == [True][scaled:]
    step(3)
    assert (opt.global_step, opt.skipped_steps) == (1, 1)
    assert_close(w, [0.5])
    assert_close(adam.state[w]["exp_avg"], [0.3])


@several_ranks
def test_scalers_that_have_drifted_apart_are_refused():
    opt = sgd([w := weight()])
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0 ** (RANK + 1))
    scaler.scale(w).backward()
    with pytest.raises(hvd.MismatchError, match="Mismatched loss scales"):
        scaler.step(opt)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_state_is_broadcast_with_the_step(momentum):
    def make(lr):
        return hvd.DistributedOptimizer(torch.optim.SGD([w], lr=lr, momentum=momentum))

    w = weight(1.0, 2.0)
    saved = make(0.001)
    for _ in range(7):
        backward((w, 1))
        saved.step()
    opt = make(0.1)
    if RANK == 0:
        opt.load_state_dict(saved.state_dict())
    if SIZE > 1:
        with pytest.raises(hvd.MismatchError, match=r"global step 7(.|\n)*global step 0"):
            backward((w, 1))
    hvd.broadcast_optimizer_state(opt, root_rank=0)
    assert (opt.param_groups[0]["lr"], opt.global_step) == (0.001, 7)
    torch.testing.assert_close(opt.state_dict()["state"], saved.state_dict()["state"])


def test_broadcasting_fresh_state_takes_no_step():
    opt = hvd.DistributedOptimizer(torch.optim.AdamW([w := weight(1.0)], weight_decay=0.5))
    hvd.broadcast_optimizer_state(opt, root_rank=0)
    assert (w.item(), w.grad, len(opt.state)) == (1, None, 0)


@only_on(2)
def test_parameters_that_some_or_no_ranks_use():
    a, b, c = weight(), weight(), weight(1.0)
    opt = hvd.DistributedOptimizer(torch.optim.SGD([a, b, c], lr=1, weight_decay=0.1))
    for _ in range(2):
        opt.zero_grad()
        backward([(a, 2), (b, 4)][RANK])
        assert (a.grad.item(), b.grad.item(), c.grad) == (1, 2, None)
        opt.step()
    assert c.item() == 1


@only_on(2)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("recipe", ["none", "synchronize", "skip_synchronize"])
def test_clipping_sees_the_reduced_gradient(recipe, op):
    opt = sgd([w := weight(0.0, 0.0)], op=op)
    backward((w, [[6, 0], [0, 8]][RANK]))
    if recipe != "none":
        opt.synchronize()
    nn.utils.clip_grad_norm_([w], 1)
    if recipe == "synchronize":
        with pytest.warns(UserWarning, match="called without optimizer.skip_synchronize") as caught:
            opt.step()
        assert [each.filename for each in caught] == [__file__]
    else:
        with opt.skip_synchronize():
            opt.step()
    assert_close(w, [-0.6, -0.8])


@several_ranks
def test_a_rank_with_no_backward_pass_gets_the_clipped_gradient():
    opt = sgd([w := weight(0.0, 0.0)])
    if RANK:
        backward((w, [30, 40]))
    nn.utils.clip_grad_norm_([w], 1)
    opt.step()
    assert_close(w, [-0.6, -0.8])
    assert_same_everywhere([w])


@only_on(2)
def test_gradients_set_by_hand():
    opt = sgd([w := weight(), v := weight()])
    w.grad = torch.tensor([1.0, 3.0][RANK])
    opt.step()
    assert w.item() == -2
    w.grad.data.fill_([2.0, 4.0][RANK])
    backward((v, 1))
    v.grad = v.grad + RANK
    opt.step()
    assert (w.item(), v.item()) == (-5, -1.5)


@pytest.mark.parametrize("through", ["the wrapper", "the wrapped"])
def test_parameters_that_are_thawed_or_added(through):
    a, thawed, added = weight(), weight().requires_grad_(False), weight()
    opt = sgd([a, thawed], lr=0.5)
    backward((a, 1), (thawed, 1))
    opt.step()
    thawed.requires_grad_()
    (opt if through == "the wrapper" else opt.optimizer).add_param_group({"params": [added]})
    opt.zero_grad()
    backward((thawed, 2 * SIZE * (RANK == 0)), (added, 4 * SIZE * (RANK == 0)))
    assert (thawed.grad.item(), added.grad.item()) == (2, 4)
    opt.step()
    assert (a.item(), thawed.item(), added.item()) == (-0.5, -1, -2)


@several_ranks
@pytest.mark.parametrize(("what", "notice"), [("weights", "'w' differs"), ("lr", "learning rate")])
def test_drift_is_noticed_once(what, notice):
    w = weight(float(RANK * (what == "weights")))
    opt = sgd([w], lr=1 + RANK * (what == "lr"), named_parameters=[("w", w)])
    with notices() as logged:
        for _ in range(2):
            backward((w, 0))
            opt.step()
    assert [notice in each for each in logged] == [True]


@only_on(2)
@pytest.mark.parametrize("as_dense", [False, True])
def test_sparse_gradients(as_dense):
    table = nn.Embedding(4, 2, sparse=True)
    nn.init.zeros_(table.weight)
    opt = sgd(table.parameters(), sparse_as_dense=as_dense)
    (table(torch.tensor([[0, 0], [2]][RANK])) * [1, 4][RANK]).sum().backward()
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense()[:, 1].tolist() == [1, 0, 2, 0]
    opt.step()
    for rank_1_joins in (False, True):
        opt.zero_grad()
        if RANK == 0:
            table(torch.tensor([1])).sum().backward()
        if RANK == 0 or not rank_1_joins:
            opt.step()
    opt.join()
    assert table.weight[:, 1].tolist() == [-1, -1, -2, 0]


@several_ranks
def test_ranks_outside_the_process_set_step_alone():
    others = hvd.add_process_set(range(1, SIZE))
    opt = sgd([w := weight()], process_set=others)
    backward((w, RANK + 1))
    opt.step()
    assert (w.item(), opt.global_step) == (-(SIZE + 2) / 2 if RANK else -1, 1)
    hvd.remove_process_set(others)


@several_ranks
def test_ranks_with_different_parameters_or_optimizers_are_told():
    w, v = weight(), weight()
    first, second = sgd([w], named_parameters=[(f"w{RANK}", w)]), sgd([v])
    with pytest.raises(hvd.MismatchError, match="same names, order, shapes"):
        backward((w, 1))
    with pytest.raises(hvd.MismatchError, match="Mismatched optimizers"):
        (first if RANK else second).step()


def test_a_new_optimizer_takes_over_and_a_dead_one_lets_go():
    w = weight()
    old, new = sgd([w], op=hvd.Sum), sgd([w], op=hvd.Sum)
    backward((w, 1))
    new.step()
    old.step()
    assert w.item() == -2 * SIZE
    gc.disable()
    del old, new
    gc.enable()
    w.grad = None
    backward((w, RANK))
    assert w.grad.item() == RANK


def test_an_older_optimizer_over_the_same_parameters():
    w = weight()
    old, new = sgd([w]), sgd([w], backward_passes_per_step=1, op=hvd.Sum)
    with old.no_sync():
        backward((w, RANK))
    assert w.grad.item() == RANK
    with pytest.raises(ValueError, match="with other options"):
        old.set_samples(1)
    with pytest.raises(ValueError, match="with other options"):
        old.step()
    del new
    w.grad = None
    backward((w, 2 * RANK))
    assert w.grad.item() == SIZE - 1


@several_ranks
def test_unequal_numbers_of_passes_are_refused():
    opt = sgd([w := weight()])
    for _ in range(1 + (RANK > 0)):
        backward((w, 1))
    with pytest.raises(hvd.MismatchError, match=r"rank 0 on \S+ ran fewer backward passes"):
        opt.step()
    assert (opt.global_step, w.item()) == (0, 0)


def test_clearing_the_model_restarts_the_count_of_passes():
    opt = sgd([w := weight()], backward_passes_per_step=2)
    backward((w, 100))
    w.grad = None
    for _ in range(2):
        backward((w, RANK))
    assert (w.grad.item(), opt.global_step) == (SIZE - 1, 0)


def test_gradients_of_two_optimizers_that_share_memory():
    a, b = weight(0.0, 0.0), weight(0.0, 0.0)
    optimizers = sgd([a], op=hvd.Sum), sgd([b], op=hvd.Sum)
    backward((a.view(1, -1) + b.view(1, -1), [[1.0, 2.0]]))
    for opt in optimizers:
        opt.step()
    assert a.tolist() == b.tolist() == [-SIZE, -2 * SIZE]
