import json

import pytest

from jobs import LINKS, run_program


def slices_in(path):
    """By rank and name, each slice's start and end; the end is None if it was still open."""
    slices, unfinished = {}, {}
    for event in json.loads(path.read_text()):
        lane = event["pid"] - 1, event["tid"]
        if event["ph"] == "B":
            assert lane not in unfinished
            unfinished[lane] = slices[lane[0], event["name"]] = [event["ts"], None]
        elif event["ph"] == "E":
            unfinished.pop(lane)[1] = event["ts"]
    return slices


@pytest.mark.parametrize("link", LINKS)
def test_a_straggler_is_plain_to_see(link, tmp_path):
    source = r"""
        from mpi4py import MPI
        pair = rr.ProcessSet([1, 2])
        rr.init(process_sets=[pair])
        if rr.rank() == 1:
            MPI.COMM_WORLD.Barrier()
        handles = [rr.allreduce_async(np.ones(100_000), name=name) for name in ("a", 'é"\\\n')]
        if rr.rank() != 1:
            MPI.COMM_WORLD.Barrier()
        list(map(rr.synchronize, handles))
        if pair.included():
            rr.broadcast(1, 2, process_set=pair)
        rr.barrier()
    """
    path = tmp_path / "a trace.json"
    path.write_text("x" * 100_000)
    run_program(source, ranks=3, RINGREDUCE_TIMELINE=str(path), **LINKS[link]).succeeded()
    slices = slices_in(path)
    arrival = slices[1, "wait allreduce.a"][0]
    for rank in (0, 2):
        wait, transfer = slices[rank, "wait allreduce.a"], slices[rank, "transfer allreduce.a"]
        assert wait[0] < arrival < wait[1] <= transfer[0] < transfer[1]
        assert (rank, 'transfer allreduce.é"\\\n') in slices
    assert [rank for rank, name in sorted(slices) if name == "transfer broadcast"] == [1, 2]
    events = json.loads(path.read_text())
    (clock,) = [event["args"] for event in events if event.get("name") == "clock"]
    assert 0 < path.stat().st_mtime + 1 - clock["start_time_since_epoch_in_micros"] / 1e6 < 130
    labels = [event["args"]["name"] for event in events if event.get("name") == "process_name"]
    assert sorted(label.split(" on ")[0] for label in labels) == ["rank 0", "rank 1", "rank 2"]


def test_starting_and_stopping(tmp_path):
    source = f"""
        os.chdir({str(tmp_path)!r})
        rr.init()
        try:
            rr.start_timeline("absent/trace.json")
            sys.exit("started")
        except rr.MismatchError if rr.rank() else FileNotFoundError as error:
            assert "absent/trace.json" in str(error)
        for name in ("first", "second"):
            early = rr.allreduce_async(1, name="before")
            rr.start_timeline(name, mark_cycles=name == "first")
            rr.synchronize(early)
            rr.allreduce(1, name=name)
            rr.stop_timeline()
            rr.stop_timeline()
            rr.allreduce(1, name="after")
    """
    run_program(source).succeeded()
    for name in ("first", "second"):
        phases = [f"wait allreduce.{name}", f"transfer allreduce.{name}"]
        slices = slices_in(tmp_path / name)
        assert set(slices) == {(rank, phase) for rank in (0, 1) for phase in phases}
        assert all(end for _, end in slices.values())
        assert ("CYCLE_START" in (tmp_path / name).read_text()) == (name == "first")


def test_after_a_crash_it_shows_who_was_waiting(tmp_path):
    source = """
        rr.init()
        rr.allreduce(1, name="done")
        if rr.rank() == 1:
            rr.allreduce(1, name="never")
        while "never" not in open(os.environ["HOROVOD_TIMELINE"]).read():
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    """
    run_program(source, HOROVOD_TIMELINE=str(tmp_path / "trace.json")).failed()
    slices = slices_in(tmp_path / "trace.json")
    assert slices[1, "wait allreduce.never"][1] is None
    assert slices[0, "transfer allreduce.done"][1] is not None


def test_a_full_disk_costs_only_the_rest_of_the_timeline(tmp_path):
    source = """
        import resource
        rr.init()
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        for _ in range(100):
            assert rr.allreduce(1) == 1
    """
    result = run_program(source, RINGREDUCE_TIMELINE=str(tmp_path / "trace.json")).succeeded()
    assert "is incomplete: File too large" in result.stderr
    assert slices_in(tmp_path / "trace.json")
