"""The wrapper keeps the wrapped optimizer whole."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

import ringreduce as rr
import ringreduce.torch as hvd
from ringreduce.torch import internals

from support import RANK, SIZE
from torch_support import DEVICE, assert_close, backward, sgd, weight


def stepped(opt, times=1):
    for _ in range(times):
        opt.zero_grad()
        backward((opt.param_groups[0]["params"][0], SIZE * (RANK == 0)))
        opt.step()
    return opt


def test_it_shares_the_wrapped_optimizers_attributes_and_hooks():
    adam, calls = torch.optim.Adam([weight()], lr=0.25), []
    adam.register_step_pre_hook(lambda *_: calls.append("before"))
    opt = hvd.DistributedOptimizer(adam)
    opt.register_step_post_hook(lambda *_: calls.append("after"))
    stepped(opt).load_state_dict(opt.state_dict())
    assert calls == ["before", "after"]
    assert isinstance(opt, torch.optim.Optimizer)
    assert (opt.state, opt.defaults) == (adam.state, adam.defaults)
    opt.param_groups = [opt.param_groups[0] | {"lr": 2}]
    assert adam.param_groups[0]["lr"] == 2
    assert "Adam" in repr(opt)


@pytest.mark.parametrize("made", ["before", "after"])
def test_schedulers(made):
    plain = torch.optim.SGD([w := weight()], lr=1)
    scheduler = StepLR(plain, 1, 0.5) if made == "before" else None
    opt = hvd.DistributedOptimizer(plain)
    scheduler = scheduler or StepLR(opt, 1, 0.5)
    for _ in range(3):
        stepped(opt)
        scheduler.step()
    assert w.item() == -1.75


def test_state_goes_to_a_plain_optimizer_and_back():
    def plain():
        return torch.optim.Adam([weight()])

    torch.save(stepped(hvd.DistributedOptimizer(plain()), 3).state_dict(), file := io.BytesIO())
    between = plain()
    between.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    loaded = hvd.DistributedOptimizer(plain())
    loaded.load_state_dict(between.state_dict())
    for opt in (loaded, hvd.DistributedOptimizer(between)):
        assert opt.global_step == opt.state_dict()["state"][0]["step"] == 3
        assert "ringreduce" not in opt.param_groups[0]
    loaded.load_state_dict(plain().state_dict())
    assert loaded.global_step == 0


def test_state_of_format_1_opens_and_a_later_one_is_refused():
    counts = {
        "format": 1,
        "kind": "torch.DistributedOptimizer",
        "global_step": 9,
        "skipped_steps": 2,
    }
    opt, state = sgd([weight()]), torch.optim.SGD([weight()], lr=3).state_dict()
    state["param_groups"][0]["ringreduce"] = counts | {"format": 2}
    with pytest.raises(ValueError, match="Upgrade ringreduce"):
        opt.load_state_dict(state)
    assert opt.param_groups[0]["lr"] == 1
    state["param_groups"][0]["ringreduce"] = counts
    opt.load_state_dict(state)
    assert (opt.global_step, opt.skipped_steps, opt.state_dict()) == (9, 2, state)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_on_its_own(clone):
    w = weight()
    opt = stepped(hvd.DistributedOptimizer(torch.optim.SGD([w], 1, 0.5), [("w", w)], op=hvd.Sum))
    StepLR(opt, 1)
    kept_by_one_rank = clone(opt) if RANK == 0 else None
    v, twin = clone((w, opt))
    stepped(twin)
    assert (opt.global_step, twin.global_step) == (1, 2)
    assert (w.item(), v.item()) == (-SIZE, -2.5 * SIZE)
    assert RANK or kept_by_one_rank.global_step == 1


def test_an_optimizer_that_was_pickled_in_format_1_carries_on():
    """It has float16 compression, a predivide factor, momentum and a scheduler."""
    path = Path(__file__).parents[2] / "stored/format1_torch.pt"
    stored = torch.load(path, map_location=DEVICE, weights_only=False)
    opt, (w,) = stored["optimizer"], stored["optimizer"].param_groups[0]["params"]
    for _ in range(2):
        backward((w, [0.5, 1]))
    opt.step()
    assert (w.tolist(), opt.param_groups[0]["lr"]) == ([-2.5, -5], 0.5)
    assert opt._stepper.how.compression is rr.Compression.fp16
    assert (opt.global_step, opt.skipped_steps, opt.backward_passes_per_step) == (2, 1, 2)
    opt.load_state_dict(stored["state"])
    assert (opt.global_step, opt.param_groups[0]["lr"]) == (1, 1)


def test_functions_load_under_their_released_module_names():
    assert pickle.loads(b"cringreduce.torch.reductions\nallreduce\n.") is hvd.allreduce
    assert pickle.loads(b"cringreduce.torch.transfers\nallgather\n.") is hvd.allgather


def test_lazy_modules():
    torch.manual_seed(0)
    model = nn.LazyLinear(1, bias=False)
    opt = sgd(model.parameters())
    for _ in range(2):
        opt.zero_grad()
        model(torch.full((1, 2), SIZE * float(RANK == 0))).sum().backward()
        assert_close(model.weight.grad, [[1, 1]])
        opt.step()
    assert not nn.modules.module._global_forward_hooks


def test_a_property_of_the_wrapped_optimizer_and_a_lambda_in_its_groups():
    class WithRate(torch.optim.SGD):
        rate = property(None, lambda self, lr: self.param_groups[0].update(lr=lr))

    opt = hvd.DistributedOptimizer(WithRate([{"params": [weight()], "decay": lambda r=RANK: r}], 1))
    opt.rate = 0.5
    hvd.broadcast_optimizer_state(opt, 0)
    assert (opt.param_groups[0]["lr"], opt.param_groups[0]["decay"]()) == (0.5, 0)


def test_a_closure_may_return_more_than_the_loss():
    opt, own = sgd([w := weight()]), torch.ones(RANK + 2)

    def closure():
        backward((w, 1))
        return {"loss": torch.tensor(2.0 * RANK), "number": 2.0 * RANK, "outputs": own}

    returned = opt.step(closure)
    assert returned["loss"].item() == returned["number"] == SIZE - 1
    assert returned["outputs"] is own


def test_bad_arguments():
    w, v = weight(), weight()
    for options, error, message in [
        ({"named_parameters": [("w", w)]}, ValueError, "1 of .* were not named"),
        ({"named_parameters": [("w", w), ("w", v)]}, ValueError, "must be unique"),
        ({"named_parameters": [w, v]}, ValueError, "pairs"),
        ({"op": hvd.Adasum, "sharded": True}, ValueError, "does not work with op=Adasum"),
        ({"op": hvd.Max}, ValueError, "Average or Sum"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, ValueError, "needs op=Average"),
        ({"backward_passes_per_step": 0}, ValueError, "at least 1"),
    ]:
        with pytest.raises(error, match=message):
            sgd([w, v], **options)
    with pytest.raises(TypeError, match="only once"):
        hvd.DistributedOptimizer(sgd([w]))
    with pytest.raises(ValueError, match="samples weights an average"):
        sgd([w], op=hvd.Sum).set_samples(1)


def test_the_wrong_front_end_names_the_right_one():
    w = torch.ones(1, device="cpu", requires_grad=True)
    for call in (rr.allreduce, lambda w: rr.broadcast_parameters([w])):
        with pytest.raises(TypeError, match=r"[Uu]se ringreduce\.torch"):
            call(w)
    with pytest.raises(
        TypeError, match=r"not ringreduce\.optim\.SGD\. Try the wrapper in ringreduce"
    ):
        hvd.DistributedOptimizer(rr.optim.SGD([], lr=1))


def test_a_share_of_a_data_set_reads_only_when_asked():
    class Counting(torch.utils.data.Dataset):
        reads = 0

        def __len__(self):
            return 1000

        def __getitem__(self, index):
            self.reads += 1
            return index, self.reads

    share = hvd.shard(data := Counting())
    assert (len(share), len(share[:7]), data.reads) == (len(range(RANK, 1000, SIZE)), 7, 0)
    assert [share[1], share[1]] == [(RANK + SIZE, 1), (RANK + SIZE, 2)]
    indices, _ = next(iter(torch.utils.data.DataLoader(share, batch_size=2)))
    assert (indices.tolist(), data.reads) == ([RANK, RANK + SIZE], 4)


def test_an_iterable_data_set_is_told_how_to_get_its_share():
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(range(3))

    with pytest.raises(TypeError, match=r"not Stream\. For a stream, .*islice"):
        hvd.shard(Stream())


def test_torch_still_uses_the_private_attributes_that_we_expect():
    plain = torch.optim.SGD([weight()], lr=1, fused=True)
    StepLR(plain, 1)
    plain.step()
    for name in (internals.HANDLES_SCALING, internals.WAS_STEPPED, internals.STEP_HOOKS):
        assert hasattr(plain, name), f"PyTorch's optimizers no longer have {name}"
