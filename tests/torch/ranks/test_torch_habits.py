"""What loops do with their gradients besides the usual three calls, with values worked by hand."""

import contextlib
import gc
import io
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

import ringreduce as rr
import ringreduce.torch as hvd
from ringreduce.core.groups.world import world
from ringreduce.torch.broadcasts import parts_of
from ringreduce.torch.gradients.watch import GradientWatch
from ringreduce.training.checks.replicas import Schedule
from ringreduce.training.stateful import TrainingState

from support import RANK, SIZE, notices, only_on, several_ranks
from torch_support import assert_close, assert_same_everywhere, backward, sgd, weight

pytestmark = pytest.mark.usefixtures("when_sent")
OPS = pytest.mark.parametrize(("op", "divisor"), [(hvd.Average, SIZE), (hvd.Sum, 1)])


def mine(*values):
    return values[RANK]


@only_on(2)
@OPS
def test_gradients_from_autograd_grad_are_reduced_once(op, divisor):
    opt = sgd([w := weight()], op=op)
    for _ in range(2):
        (w.grad,) = torch.autograd.grad(w * mine(10, 2), w)
        w.grad += torch.autograd.grad(w * mine(10, 2), w)[0]
        opt.step()
    assert w.item() == -48 / divisor


@OPS
def test_a_probe_on_one_rank_changes_nothing(op, divisor):
    opt = sgd([w := weight()], op=op, backward_passes_per_step=2)
    for _ in range(2):
        backward((w, 1))
        for _ in range(RANK):
            assert torch.autograd.grad(w * 5, w)[0].item() == 5
    assert w.grad.item() == 2 * SIZE / divisor
    opt.step()


@only_on(2)
@OPS
def test_optimizers_that_share_a_parameter_and_a_branch(op, divisor):
    s, v = weight(), weight()
    first, second = sgd([s], op=op), sgd([s, v], op=op)
    backward(*[(s, 1), (v, 1)][: 2 - RANK])
    first.step()
    second.step()
    assert (s.item(), v.item()) == (-4 / divisor, -1 / divisor)


@only_on(2)
def test_optimizers_that_share_a_parameter_and_count_samples():
    s, u, v = weight(), weight(), weight()
    optimizers = sgd([s, u]), sgd([s, v])
    for opt in optimizers:
        opt.set_samples(mine(1, 3))
    backward(*[(each, mine(4, 0)) for each in (s, u, v)])
    assert [each.grad.item() for each in (s, u, v)] == [1, 1, 1]
    optimizers[0].step()
    optimizers[0].zero_grad()
    optimizers[0].set_samples(1)
    backward((s, 1))
    with pytest.raises(ValueError, match="has counted other samples"):
        optimizers[0].step()


@only_on(2)
def test_gradients_set_by_hand_for_a_shared_optimizer_that_one_rank_leaves_empty():
    s, v = weight(), weight()
    optimizers = sgd([s], op=hvd.Sum), sgd([s, v], op=hvd.Sum)
    backward((s, 1), (v, 1))
    for opt in optimizers:
        opt.step()
    s.grad, v.grad = mine(torch.ones_like(s), None), torch.full_like(v, 3)
    for opt in optimizers:
        opt.step()
    assert (s.grad.item(), v.grad.item()) == (1, 6)


def test_an_optimizer_that_is_collected_amid_our_own_work(monkeypatch):
    s, v = weight(), weight()
    older, newer = sgd([s, v]), [sgd([s])]
    newer[0].step()
    look = GradientWatch.look

    def look_and_collect(self, *args):
        mask = self._mask
        newer.clear()
        gc.collect()
        assert self._mask == mask
        return look(self, *args)

    monkeypatch.setattr(GradientWatch, "look", look_and_collect)
    older.step()
    older.zero_grad()
    backward((s, SIZE * (RANK == 0)))
    assert s.grad.item() == 1


@only_on(2)
def test_an_optimizer_that_steps_more_often_than_the_one_it_shares_with_is_refused():
    s, v = weight(), weight()
    older, newer = sgd([s]), sgd([s, v])
    newer.set_samples(1)
    backward((s, 1), (v, 1))
    older.zero_grad()
    older.set_samples(1)
    backward((s, 1))
    with pytest.raises(ValueError, match="has counted other samples"):
        older.step()


@only_on(2)
@pytest.mark.parametrize("clear", ["optimizer", "model"])
def test_a_batch_keeps_its_samples_when_its_first_gradients_are_cleared(clear):
    opt = sgd([w := weight()])
    opt.set_samples(mine(3, 1))
    backward((w, 100))
    opt.zero_grad() if clear == "optimizer" else setattr(w, "grad", None)
    backward((w, mine(4, 0)))
    assert w.grad.item() == 3


@only_on(2)
def test_a_cleared_batch_does_not_count_again_for_another_optimizers_pass():
    ours, other = sgd([w := weight()]), sgd([v := weight()])
    ours.set_samples(5)
    backward((w, 100))
    ours.zero_grad()
    backward((v, 1))
    other.step()
    ours.set_samples(mine(3, 1))
    backward((w, mine(4, 0)))
    assert w.grad.item() == 3


@only_on(2)
def test_an_idle_ranks_zeros_do_not_cost_a_batch_its_samples():
    optimizers = sgd([w := weight()]), sgd([v := weight()])
    backward((w, 1), (v, 1))
    for opt in optimizers:
        opt.zero_grad(set_to_none=False)
    for batch in mine([(v, 6), (w, 4)], []):
        for opt in optimizers:
            opt.set_samples(1)
        backward(batch)
        nn.utils.clip_grad_norm_([w, v], 100)
    for opt in optimizers:
        opt.step()
    assert (w.item(), v.item()) == (-2, -3)


@only_on(2)
@pytest.mark.parametrize("leaves", [False, True])
@pytest.mark.parametrize("as_dense", [False, True])
def test_a_gradient_turns_sparse_while_a_rank_still_has_a_dense_one(leaves, as_dense):
    opt = sgd([table := nn.Parameter(torch.zeros(2, 1))], op=hvd.Sum, sparse_as_dense=as_dense)
    other = sgd([v := weight()], op=hvd.Sum)
    table.sum().backward()
    opt.step()
    if RANK == 0:
        opt.zero_grad()
        (nn.functional.embedding(torch.tensor([1]), table, sparse=True).sum() + v.sum()).backward()
    elif leaves:
        with other.no_sync():
            backward((v, 1))
    if RANK == 0 or not leaves:
        opt.step()
    opt.join(other)
    assert table.flatten().tolist() == [-2, -3]


@only_on(2)
@pytest.mark.parametrize("sizes", [(3, 1), (2, 2)])
def test_a_step_without_samples_after_unequal_batches_gets_a_notice(sizes):
    opt = sgd([w := weight()])
    opt.set_samples(mine(*sizes))
    with notices() as logged:
        for _ in range(3):
            opt.zero_grad()
            backward((w, 1))
            opt.step()
    assert ["holds for one step" in each for each in logged] == [True] * (sizes == (3, 1))


def test_the_programs_hook_sees_gradients_before_they_are_weighted():
    opt, seen = sgd([w := weight()]), []
    w.register_hook(lambda grad: seen.append(grad.item()))
    for _ in range(3):
        opt.set_samples(1)
        backward((w, 6))
    assert seen == [6, 6, 6]
    assert_close(w.grad, 6)


@several_ranks
@pytest.mark.parametrize("synchronizes", [False, True])
def test_clipping_gradients_that_were_set_by_hand(synchronizes):
    opt = sgd([w := weight()])
    with notices() as logged:
        (w.grad,) = torch.autograd.grad(w * (3 + RANK), w)
        if synchronizes:
            opt.synchronize()
        nn.utils.clip_grad_norm_(w, 1)
        with opt.skip_synchronize() if synchronizes else contextlib.nullcontext():
            opt.step()
    assert ["not for clipping" in each for each in logged] == [True] * (not synchronizes)


def test_a_broadcast_at_every_step_does_not_cause_a_check_at_every_step(monkeypatch):
    opt, checked = sgd([w := weight()]), []
    monkeypatch.setattr(Schedule, "checked", counting(Schedule.checked, checked))
    for _ in range(20):
        hvd.broadcast_parameters([("statistics", torch.zeros(1))], 0)
        backward((w, 1))
        opt.step()
    assert len(checked) == 5 + (SIZE > 1)  # at steps 1, 2, 4, 8 and 16, and after the first pass


def counting(function, calls):
    return lambda *args: calls.append(function(*args))


def failing_backward(*params):
    """It raises after it has added 1 to each gradient."""

    def fail(_):
        raise MemoryError

    early = torch.ones((), requires_grad=True) * 1
    early.register_hook(fail)
    loss = early
    for param in params:
        loss = loss + param.sum()
    with pytest.raises(MemoryError):
        loss.backward()


@OPS
@pytest.mark.parametrize(("then", "each_rank"), [("step", 11), ("set by hand", 3), ("retry", 5)])
def test_a_pass_that_raises_on_all_ranks_loses_nothing(op, divisor, then, each_rank):
    opt = sgd([w := weight()], op=op)
    backward((w, 10))
    failing_backward(w)
    if then == "set by hand":
        w.grad = torch.full_like(w, 3)
    elif then == "retry":
        w.grad = None
        backward((w, 5))
    opt.step()
    assert_close(w, -each_rank * SIZE / divisor)


def test_the_samples_of_a_pass_that_raised_go_with_its_gradients():
    opt = sgd([w := weight()])
    opt.set_samples(8)
    failing_backward(w)
    w.grad.zero_()
    opt.set_samples(2)
    backward((w, 5))
    assert_close(w.grad, 5)


@several_ranks
def test_ranks_may_move_their_parameters_by_their_own_gradients_within_a_step():
    opt = sgd([w := weight()])
    with notices() as logged:
        for _ in range(3):
            with opt.no_sync():
                backward((w, RANK))
            shift = w.grad.clone()
            w.data += shift
            opt.zero_grad()
            backward((w, 1))
            w.data -= shift
            opt.step()
            opt.zero_grad()
    assert (w.item(), logged) == (-3, [])


@only_on(2)
def test_a_conjugated_gradient_on_one_rank():
    w = nn.Parameter(torch.zeros((), dtype=torch.complex64))
    opt = sgd([w])
    (mine(w.conj(), w) * (1 + 2j)).real.backward()
    assert w.grad.item() == 1
    opt.step()
    assert w.item() == -1


@only_on(2)
@OPS
def test_a_flat_buffer_stays_the_gradients(op, divisor):
    w, v, flat = weight(), weight(0.0, 0.0), torch.zeros(3)
    w.grad, v.grad = views = flat[0], flat[1:]
    opt = sgd([w, v], op=op)
    for _ in range(3):
        flat.zero_()
        for _ in range(2):
            backward((w, mine(10, 2)), (v, 1))
        assert flat.tolist() == [24 / divisor, 4 / divisor, 4 / divisor]
        opt.step()
    assert (w.item(), w.grad is views[0], v.grad is views[1]) == (-72 / divisor, True, True)


@only_on(2)
def test_gradients_that_share_memory_on_one_rank_only():
    a, b, upstream = weight(0.0, 0.0), weight(0.0, 0.0), torch.full((1, 2), mine(2.0, 6.0))
    opt = sgd([a, b])
    (a.view(1, -1) + b.view(1, -1) * mine(1, 2) if RANK else a[None] + b[None]).backward(upstream)
    assert (a.grad.tolist(), b.grad.tolist()) == ([4, 4], [7, 7])
    assert upstream.tolist() == [[mine(2, 6)] * 2]
    opt.zero_grad()
    a.grad, b.grad = torch.autograd.grad((a + b).sum() if RANK else (a + 3 * b).sum(), [a, b])
    opt.step()
    assert (a.tolist(), b.tolist()) == ([-1, -1], [-2, -2])


@only_on(2)
@pytest.mark.parametrize("through", ["the tensor", "its data"])
def test_a_change_in_place_that_differs_between_ranks_is_averaged(through):
    opt = sgd([w := weight()])
    with notices() as logged:
        for _ in range(6):
            opt.zero_grad()
            backward((w, 1))
            (w.grad if through == "the tensor" else w.grad.data).add_(mine(0, 2))
            opt.step()
    assert (w.item(), logged) == (-12, [])


@only_on(2)
def test_an_optimizer_without_gradients_may_step_first_among_those_that_share():
    w, v = weight(), weight()
    idle, both = sgd([v], op=hvd.Sum), sgd([w, v], op=hvd.Sum)
    with notices() as logged:
        backward((w, 1))
        both.step()
        idle.step()
        w.grad.zero_()
        w.grad = w.grad + mine(0, 3)
        idle.step()
        both.step()
    assert (w.item(), logged) == (-5, [])


@several_ranks
def test_clipping_causes_no_second_reduction():
    class Counting:
        calls = 0

        def compress(self, tensor):
            self.calls += 1
            return tensor, None

        def decompress(self, tensor, context):
            return tensor

    opt = sgd([w := weight(0.0, 0.0)], compression=(counting := Counting()))
    for _ in range(3):
        opt.zero_grad()
        backward((w, [RANK, 10]))
        nn.utils.clip_grad_norm_([w], 1)
        opt.step()
    assert counting.calls == 3


@several_ranks
def test_what_cannot_be_told_apart_gets_a_notice():
    summing, late = sgd([w := weight()], op=hvd.Sum), sgd([v := weight()])
    with notices() as logged:
        backward((w, 1))
        w.grad += RANK
        summing.step()
        with late.no_sync():
            backward((v, 10 * RANK + 1))
        nn.utils.clip_grad_norm_([v], 1)
        late.step()
    assert_same_everywhere([w, v])
    assert ["under op=Sum" in logged[0], "but not for clipping" in logged[1]] == [True] * 2
    assert len(logged) == 2


@only_on(2)
def test_a_batch_that_misses_an_optimizer_still_counts_for_it():
    a, b = weight(), weight()
    optimizers = sgd([a]), sgd([b])
    for samples, reached in [(mine(1, 2), [a, b]), (mine(2, 3), [a])]:
        for opt in optimizers:
            opt.set_samples(samples)
        backward(*[(each, 8) for each in reached])
    assert_close(torch.stack([a.grad, b.grad]), [8, 3])
    for opt in optimizers:
        opt.step()
    assert_close(torch.stack([a, b]), [-8, -3])


@only_on(2)
def test_passes_of_one_batch_add_up_and_a_zero_gradient_keeps_its_samples():
    opt = sgd([w := weight()])
    with opt.no_sync():
        opt.set_samples(2)
        backward((w, mine(0, 3)))
    opt.set_samples(mine(1, 5))
    for _ in range(2):
        backward((w, 2))
    assert_close(w.grad, (2 * 3 + 6 * 4) / 10)


@only_on(2)
def test_dense_and_sparse_gradients_in_one_window():
    table = nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))
    opt = sgd(table.parameters())
    opt.set_samples(mine(1, 3))
    backward((table.weight, 4))
    opt.set_samples(2)
    (table(torch.tensor([RANK])) * 8).sum().backward()
    assert_close(table.weight.grad[:, 0], [4, 4, 2])
    for _ in range(2):
        opt.zero_grad(set_to_none=False)
        with opt.no_sync():
            (table(torch.tensor([RANK])) * 2).sum().backward()
        opt.step()
        table.weight.grad = table.weight.grad.to_sparse(1)
    assert table.weight[:, 0].tolist() == [-2, -2, 0]


@only_on(2)
def test_a_sparse_gradient_with_two_sparse_dimensions_keeps_them_and_its_tensor():
    opt = sgd([w := nn.Parameter(torch.zeros(2, 3))])
    torch.gather(w, 1, torch.tensor([[RANK], [2]]), sparse_grad=True).sum().backward()
    grad = w.grad
    torch.gather(w, 1, torch.tensor([[0], [2]]), sparse_grad=True).sum().backward()
    opt.step()
    assert (w.grad is grad, grad.sparse_dim()) == (True, 2)
    assert w.tolist() == [[-1.5, -0.5, 0], [0, 0, -2]]


@only_on(2)
def test_passes_count_for_an_optimizer_that_another_rank_reaches():
    a, b = weight(), weight()
    optimizers = [sgd([each], backward_passes_per_step=2) for each in (a, b)]
    for reached in mine([[a, b], [a], [a, b]], [[a], [b], [b]]):
        backward(*[(each, 2) for each in reached])
    assert b.grad.item() == 4
    for opt in optimizers:
        opt.step()
    assert (a.item(), b.item()) == (-4, -4)


@only_on(2)
@pytest.mark.parametrize("samples", [False, True])
def test_a_rank_that_joins_between_passes_leaves_its_part_behind(samples):
    opt = sgd([w := weight()])
    for number in range(mine(1, 3)):
        if samples:
            opt.set_samples(2)
        with opt.no_sync() if number == 1 else contextlib.nullcontext():
            backward((w, mine(8, 4)))
        if number == 0:
            w.grad /= 2
    if RANK == 1:
        opt.step()
    opt.join()
    assert_close(w, -7 / 2 if samples else -7)


@several_ranks
@pytest.mark.parametrize("busiest", [0, 1])
def test_optimizers_that_join_one_after_the_other(busiest):
    a, b = weight(), weight()
    optimizers = sgd([a], op=hvd.Sum), sgd([b], op=hvd.Sum)
    for _ in range(2 * (busiest == RANK)):
        backward((a, 1), (b, 1))
        for opt in optimizers:
            opt.step()
            opt.zero_grad()
    optimizers[0].join()
    if busiest != RANK:  # It comes last to the second join.
        time.sleep(0.05)
    optimizers[1].join()
    assert (a.item(), b.item(), optimizers[1].global_step) == (-2, -2, 2)


@several_ranks
def test_an_idle_rank_does_not_bring_back_its_last_gradient():
    opt = sgd([w := weight()], op=hvd.Sum)
    for step in range(3):
        if RANK or not step:
            opt.zero_grad()
            backward((w, 1))
        opt.step()
    assert w.item() == 2 - 3 * SIZE


@only_on(2)
@pytest.mark.parametrize("inputs", [False, True])
def test_compiled_autograd(inputs):
    opt = sgd([w := weight(), v := weight()])
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        for _ in range(2):
            opt.zero_grad()
            torch.autograd.grad(w * 7, w)
            ((w + v) * mine(1, 3)).backward(inputs=[w, v] if inputs else None)
            assert (w.grad.item(), v.grad.item()) == (2, 2)
            nn.utils.clip_grad_value_([w], 1.5)
            opt.step()
    assert (w.item(), v.item(), opt.global_step) == (-3, -4, 2)


@several_ranks
def test_an_error_under_compiled_autograd_arrives_at_the_next_call():
    opt = sgd([w := weight()], named_parameters=[(f"w{RANK}", w)])
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        (w * 1).backward()
    with pytest.raises(hvd.MismatchError, match="Mismatched optimizers"):
        opt.zero_grad()


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
def test_a_compiled_step_compiles_the_update():
    def backend(graph, _):
        graphs.append(graph)
        return lambda *arguments: (runs.append(1), graph(*arguments))[1]

    graphs, runs, w, alone = [], [], weight(1.0), weight(1.0)
    opt = hvd.DistributedOptimizer(torch.optim.Adam([w], 0.1))
    reference, step = torch.optim.Adam([alone], 0.1), torch.compile(opt.step, backend=backend)
    with notices() as logged:
        for number in range(4):
            opt.zero_grad()
            backward((w, number + SIZE * (RANK == 0)))
            step()
            alone.grad = torch.tensor([number + 1.0])
            reference.step()
    assert_close(w, alone)
    assert (opt.global_step, len(runs), logged) == (4, 4, [])
    assert ["addcdiv" in graph.code for graph in graphs] == [True]


class Lookahead:
    """As many do, it shares the groups of the optimizer inside, and has a state of its own."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0
        self.slow = [param.detach().clone() for param in self.param_groups[0]["params"]]

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 2 == 0:
            for slow, param in zip(self.slow, self.param_groups[0]["params"], strict=True):
                param.detach().copy_(slow.lerp_(param.detach(), 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow, "count": self.count}

    def load_state_dict(self, state):
        assert state.keys() == {"inner", "slow", "count"}
        self.inner.load_state_dict(state["inner"])
        self.slow, self.count = state["slow"], state["count"]


class DerivedLookahead(Lookahead, torch.optim.Optimizer):
    pass


@pytest.mark.parametrize("kind", [Lookahead, DerivedLookahead])
@pytest.mark.parametrize("ours", ["inside", "around"])
def test_an_optimizer_that_wraps_another(kind, ours):
    plain = torch.optim.SGD([w := weight()], lr=1)
    if ours == "inside":
        outer = kind(opt := hvd.DistributedOptimizer(plain))
    else:
        outer = opt = hvd.DistributedOptimizer(kind(plain))
    with notices() as logged:
        for number in range(5):
            if number == 3:
                hvd.broadcast_optimizer_state(outer, 0)
            if number < 4 or RANK == 0:
                outer.zero_grad()
                backward((w, SIZE * (RANK == 0)))
                outer.step()
        opt.join(*[outer] * (ours == "inside"))
    assert (w.item(), opt.global_step, outer.count, logged) == (-3, 5, 5, [])
    assert ours == "around" or outer.param_groups[0] is plain.param_groups[0]


@several_ranks
@pytest.mark.parametrize("clears", ["to None", "in place"])
def test_an_update_in_a_hook_gets_a_notice_at_once(clears):
    def update(param):
        param.data -= param.grad
        param.grad = None if clears == "to None" else param.grad.zero_()

    params = [weight(), nn.Parameter(torch.zeros(20_000))]
    opt = sgd(params)
    for param in params:
        param.register_post_accumulate_grad_hook(update)
    with notices() as logged:
        backward(*[(param, 1 + 2 * RANK) for param in params])
    assert ["not during backward()" in each for each in logged] == [True]
    params[0].register_post_accumulate_grad_hook(lambda _: opt.step())
    with pytest.raises(RuntimeError, match=r"step\(\) cannot be called during backward"):
        backward((params[0], 1))
    opt.zero_grad()


@several_ranks
@pytest.mark.parametrize("how", ["a dropped wrapper", "the wrapped optimizer", "by hand"])
def test_an_update_that_bypasses_step_is_averaged_and_noticed(how):
    plain = torch.optim.SGD([w := weight()], lr=1)
    kept = [hvd.DistributedOptimizer(plain)]
    if how == "a dropped wrapper":
        kept.clear()
        gc.collect()
    with notices() as logged:
        for _ in range(steps := 16 if how == "by hand" else 1):
            plain.zero_grad()
            backward((w, SIZE * (RANK == 0)))
            w.data.sub_(w.grad) if how == "by hand" else plain.step()
    assert w.item() == -steps
    assert ["call step() on that" in each for each in logged] == [True]


def test_moving_the_parameters_between_two_passes_is_no_bypass():
    opt = sgd([w := weight()])
    with notices() as logged:
        for _ in range(3):
            for shift in (1, 1, 1, 1, 1, 1, 1, -7):
                opt.zero_grad()
                backward((w, 1))
                w.data += shift
            opt.step()
    assert logged == []


@several_ranks
def test_a_scheduler_that_was_restored_on_one_rank_is_noticed():
    opt = sgd([w := weight()])
    scheduler = StepLR(opt, 10)
    scheduler.last_epoch = 8 * (RANK == 0)
    hvd.broadcast_optimizer_state(opt, 0)
    with notices() as logged:
        for _ in range(3):
            backward((w, 0))
            opt.step()
            scheduler.step()
    assert ["restoring a scheduler" in each and "step 2" in each for each in logged] == [True]


@pytest.fixture
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("change", ["double", "load", "load on one rank"])
def test_parameters_whose_tensors_are_swapped(change, swapping):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    opt = sgd(model.parameters())
    for _ in range(3):
        if change == "double":
            model.float().double()
        elif change == "load" or RANK == 0:
            model.load_state_dict(model.state_dict())
        model.zero_grad()
        model(torch.full_like(model.weight, SIZE * (RANK == 0))).backward()
        assert model.weight.grad.item() == 1
        opt.step()
    assert model.weight.item() == -3


@pytest.mark.parametrize("samples", [None, 97])
def test_compression_neither_overflows_nor_is_left_out(samples):
    predivide = 1 if samples else 8
    options = {"compression": hvd.Compression.fp16, "gradient_predivide_factor": predivide}
    opt = sgd([w := nn.Parameter(torch.zeros(300_000))], **options)
    if samples:
        opt.set_samples(1 if RANK else samples)
    backward((w, exact := 60001.0 if samples else 100001.0))
    opt.step()
    assert w[0].item() == pytest.approx(-exact, rel=2e-3)
    assert w[0].item() == (w[0] / predivide).half().item() * predivide
    scales = {"prescale_factor": 1 / 8, "postscale_factor": 8}
    result = hvd.allreduce(torch.tensor(1e5), compression=hvd.Compression.fp16, **scales)
    assert result.item() == pytest.approx(1e5, rel=2e-3)


def test_synchronize_takes_a_handle_of_the_core_and_refuses_a_list():
    assert hvd.synchronize(rr.allreduce_async(np.ones(1), op=rr.Sum)).tolist() == [SIZE]
    handles = [hvd.allreduce_async(torch.ones(1))]
    with pytest.raises(TypeError, match="not list"):
        hvd.synchronize(handles)
    assert hvd.synchronize(*handles).item() == 1


class Growing(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.layer = nn.LazyLinear(1)
        self.register_buffer("cache", torch.arange(float(length)))
        self.register_buffer("empty", torch.zeros(0))


@pytest.mark.parametrize("through", ["broadcast", "join"])
def test_buffers_and_lazy_parameters_take_the_roots_shapes(through):
    model = Growing(3 if RANK == 0 else RANK - 1)
    if RANK == 0:
        model.layer(torch.ones(2))
    if through == "broadcast":
        hvd.broadcast_parameters(model.state_dict(), 0)
    else:
        opt = sgd([w := weight()])
        if RANK == 0:
            backward((w, 1))
        opt.join(model)
    assert (model.cache.tolist(), model.empty.shape) == ([0, 1, 2], (0,))
    assert_same_everywhere(model.state_dict().values())


@several_ranks
def test_a_refused_broadcast_names_the_entry():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1 + (RANK == 1), 1))
    with pytest.raises(hvd.MismatchError, match=r"'1.weight' is float32 \(1, 2\), but .* \(1, 1\)"):
        hvd.broadcast_parameters(model.state_dict(), 0)
    with pytest.raises(TypeError, match="parameter 'kind' must be a"):
        hvd.broadcast_parameters({"kind": torch.qint8}, 0)


def test_a_snapshot_brings_back_the_model_the_optimizer_and_the_step():
    def train():
        opt.zero_grad()
        model(torch.arange(4.0).reshape(2, 2) * (RANK + 1)).square().mean().backward()
        opt.step()
        return opt.global_step, [each.tolist() for each in model.state_dict().values()]

    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    opt = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.1))
    state = TrainingState([*parts_of(opt), *parts_of(model)])
    state.sync(world(), 0)
    train()
    snapshot, expected = state.snapshot(), train()
    for _ in range(2):
        state.restore(snapshot)
        assert train() == expected


def test_a_reduced_gradient_loads_as_plain_weights():
    opt = sgd([w := weight()])
    backward((w, 1))
    torch.save(w.grad, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).item() == 1
    opt.step()
