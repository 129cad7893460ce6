"""The coordinator's decisions, with workers that are only lists of what they were told."""

import pytest

from ringreduce.core.bootstrap.tcp import wire
from ringreduce.core.settings import Settings
from ringreduce.launch.elastic.coordinator import Coordinator, Worker
from ringreduce.launch.elastic.slots import Slot, SlotPlanner
from ringreduce.launch.request.hosts import Host
from ringreduce.launch.request.options import ElasticOptions


class Job:
    def __init__(self, hosts, **options):
        self.said, self.evicted, self.told, self.workers = [], [], {}, []
        options = ElasticOptions(**{"least": 1} | options)
        self.it = Coordinator(options, Settings(), self.said.append, str, self.evicted.append)
        for host in hosts:
            self.ask(self.add(host), None)
        self.it.advance(0)
        self.it.hear(self.workers[0], wire.TRAINING)

    def add(self, host):
        told = self.told[len(self.workers)] = []
        self.workers.append(Worker(len(self.workers), host, lambda word, *_: told.append(word)))
        self.it.add(self.workers[-1])
        return self.workers[-1]

    def ask(self, worker, commit, error=None):
        self.it.hear(worker, wire.READY, commit, error, False)

    def sync(self, job_number):
        for each in self.it.members:
            self.it.hear(each, wire.SYNCED, job_number, "there")

    def ranks(self):
        self.it.advance(1)
        return [each.number for each in self.it.members]


def test_rank_0_has_the_newest_commit_and_a_hosts_ranks_are_together():
    job = Job("aabb")
    job.sync(1)
    job.it.remove(job.workers[1], "died")
    job.ask(job.add("a"), wire.NO_COMMIT)
    for number, commits in [(0, 7), (2, 7), (3, 8)]:
        job.ask(job.workers[number], [1, 0, commits], "lost")
    assert job.ranks() == [3, 2, 0, 4]


def test_newcomers_alone_never_form_a_job():
    job = Job("a")
    job.ask(job.add("b"), wire.NO_COMMIT)
    job.it.remove(job.workers[0], "died")
    assert job.ranks() == [0]
    assert job.it.is_over


def test_workers_that_must_leave_first_hand_over_the_state():
    job = Job("a")
    job.sync(1)
    (old,) = job.workers
    old.must_leave = True
    assert (job.ranks(), job.told[0][-1]) == ([0], wire.INVITED)
    job.ask(new := job.add("b"), wire.NO_COMMIT)
    assert (job.ranks(), job.told[0][-1]) == ([0], wire.CHANGE)
    job.ask(old, [1, 0, 5])
    assert job.ranks() == [0, 1]
    job.sync(2)
    job.ranks()
    for each in (old, new):
        job.ask(each, [2, 0, 6])
    assert (job.ranks(), job.told[0][-1]) == ([1], wire.DISMISSED)


def test_a_handover_stays_within_the_maximum():
    job = Job("aa", most=2)
    job.sync(1)
    for old in list(job.workers):
        old.must_leave = True
        job.ask(old, [1, 0, 5])
        job.ask(job.add("b"), wire.NO_COMMIT)
    assert job.ranks() == [0, 2]


def test_a_newcomer_that_cannot_connect_is_dropped_and_the_job_goes_on():
    job = Job("a")
    job.sync(1)
    new = job.add("b")
    for _ in range(4):
        job.ask(job.workers[0], [1, 0, 5], "no route")
        job.ask(new, wire.NO_COMMIT, "no route")
        job.ranks()
    assert (job.evicted, job.ranks()) == ([new], [0])


def test_it_says_so_if_rank_0_is_lost_before_the_first_sync():
    job = Job("aa")
    job.it.remove(job.workers[0], "died")
    job.ask(job.workers[1], [0, 0, 0], "lost")
    assert job.ranks() == [1]
    assert "before it had shared its state" in job.said[0]


@pytest.mark.parametrize(("cooldown", "waits"), [(None, [None]), ((10, 25), [10, 20, 25, 25])])
def test_only_the_lost_slot_is_barred(cooldown, waits):
    slots, lost, now = SlotPlanner(None, cooldown), Slot("a", 1), 0
    slots.follow([Host("a", 2)])
    for wait in waits:
        slots.lose(lost, now)
        assert slots.to_fill([], [], now + (wait or 1e9) - 1) == [Slot("a", 0)]
        now += wait or 0
        assert (lost in slots.to_fill([], [], now)) == bool(wait)
    slots.lose(lost, now)
    slots.follow([])
    slots.follow([Host("a", 2)])
    assert lost in slots.to_fill([], [], now)
