"""A job needs nothing but the interface of a Rendezvous, which ours keep to."""

import pytest

from jobs import KINDS, environment, finish, python, run_program, start

IN_FILES = """
    from pathlib import Path
    from ringreduce.core.bootstrap.rendezvous import Rendezvous
    from ringreduce.core.settings import Settings
    from ringreduce.job.job import Job

    class InFiles(Rendezvous):
        def __init__(self, name, rank, size):
            self.name, self.rank, self.size, self.turns, self.made = name, rank, size, 0, []

        def allgather(self, data):
            self.turns += 1
            files = [Path(f"{self.name}-turn{self.turns}-{rank}") for rank in range(self.size)]
            (draft := Path(f"draft{os.getpid()}")).write_bytes(data)
            draft.rename(files[self.rank])
            while not all(map(Path.exists, files)):
                time.sleep(0.005)
            return list(map(Path.read_bytes, files))

        def subgroup(self, members):
            self.made.append(members := list(members))
            name = f"{self.name}{members}{self.made.count(members)}"
            return InFiles(name, members.index(self.rank), len(members))

        def first_on_host(self):
            return 0

    job = Job(InFiles("job", int(sys.argv[1]), 3), Settings(timeout=120))
    job.add(pair := rr.ProcessSet([0, 2]))
    total = rr.allreduce(np.full(100_000, rr.rank() + 1), op=rr.Sum)[-1]
    print(total, pair.included() and rr.allreduce(rr.rank(), process_set=pair), job.world.link)
    job.close()
    assert "mpi4py" not in sys.modules
"""


def test_a_job_runs_on_a_rendezvous_that_is_not_mpis(tmp_path):
    ranks = [start([*python(IN_FILES), rank], environment(), tmp_path) for rank in range(3)]
    printed = [result.succeeded().stdout for result in [finish(each, 60) for each in ranks]]
    assert printed == [f"6 {average} shared memory\n" for average in (1.0, False, 1.0)]


@pytest.mark.parametrize("mpi", KINDS)
def test_a_subgroup_is_made_by_its_members_alone(mpi):
    source = """
        from ringreduce.core.bootstrap.start import meet_everyone
        from ringreduce.core.settings import read_settings
        everyone = meet_everyone("test", read_settings(os.environ), lambda: None).subgroup(range(3))
        names = None
        if everyone.rank != 1:
            part = everyone.subgroup([2, 0])
            assert (part.rank, part.size, part.first_on_host()) == (everyone.rank == 0, 2, 0)
            names = part.allgather(b"x" * everyone.rank)
            part.close()
        assert everyone.share(names) == [[b"xx", b""], None, [b"xx", b""]]
    """
    run_program(source, 3, mpi).succeeded()
