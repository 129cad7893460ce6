"""The rule for relaxed updates, on random orders of requests."""

import random

import pytest

from ringreduce.core.roster import Roster
from ringreduce.training.relaxed.quorum import Offer, Quorum, StepRequest, Then
from ringreduce.training.relaxed.rule import Rule


@pytest.mark.parametrize("seed", range(5))
def test_every_program_ends_and_every_gradient_is_used_or_counted(seed):
    rng = random.Random(seed)
    for _ in range(100):
        size = rng.randint(2, 7)
        rule = Rule(rng.randint(1, size - 1), rng.choice([0, 0, 1, 3]))
        quorum = Quorum(rule, Roster(0, range(size), ["a"] * size, [0] * size))
        programs = [
            [*rng.choices([Then.NOTHING, Then.FLUSH], [9, 1], k=rng.randint(0, 15)), Then.JOIN]
            for _ in range(size)
        ]
        seen, free = [0] * size, set(range(size))
        offered = used = 0
        while any(programs):
            able = sorted(rank for rank in free if programs[rank])
            assert able, "all ranks wait"
            for rank in rng.sample(able, rng.randint(1, len(able))):
                then = programs[rank].pop(0)
                offers = then is Then.NOTHING or rng.random() < 0.3
                quorum.take(
                    rank, StepRequest(Offer(seen[rank], 0, False) if offers else None, then)
                )
                offered += offers
                if then is Then.NOTHING and rank not in quorum.ready:
                    assert quorum.updates - seen[rank] > rule.max_staleness
                    seen[rank] = quorum.updates
                else:
                    free.remove(rank)
            if due := quorum.take_due():
                assert len(due) >= rule.replicas_to_aggregate or not free
                assert all(quorum.updates - seen[rank] <= rule.max_staleness for rank in due)
                quorum.updates += 1
                used += len(due)
            assert len(quorum.ready) < rule.replicas_to_aggregate
            answered = due - quorum.away.keys()
            rested = quorum.take_rested()
            assert not rested or not (free or answered)
            for rank in answered | rested:
                seen[rank] = quorum.updates
                free.add(rank)
        assert free == set(range(size))
        assert offered == used + quorum.dropped
