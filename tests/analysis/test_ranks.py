import json
import pickle
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from trace_writers import SAMPLES, Program, needs_samples, write_nsys

from profile_run.analysis import InputError, dask_cluster, executors, reading, render, report

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"


def add_rank(program, rank, compute_ns, collective_ns, steps=2, idle_ns=0):
    program.pid = 100 + rank
    for _ in range(steps):
        with program.range("decode"), program.range("layer"):
            program.stage("mlp", compute_ns)
            program.gpu_time += idle_ns
            program.stage("reduce", collective_ns, ALL_REDUCE)
    return program


def write_ranks(folder, count, slow):
    """Every rank's all-reduce moves data for 10 µs, once the slow rank has arrived."""
    for rank in range(count):
        compute_ns = 150_000 if rank == slow else 100_000 + rank
        write_nsys(add_rank(Program(), rank, compute_ns, 160_000 - compute_ns), folder, f"rank-{rank:02}")
    return folder


def same(one, other):
    """Equal reports, but for the wording of warnings."""
    first, second = (each.to_dict() for each in (one, other))
    assert first | {"warnings": None} == second | {"warnings": None}
    for name, phase in one.breakdown.items():
        for path, tally in phase.stages.items():
            assert other.breakdown[name].stages[path] == pytest.approx(tally)
        assert other.timeline(name).equals(one.timeline(name))
    assert other.records.equals(one.records)
    assert other.kernels.equals(one.kernels)


def test_waiting_and_the_straggler_in_one_trace_of_three_processes(tmp_path):
    program = Program()
    for rank, (compute_ns, collective_ns) in enumerate([(100_000, 60_000), (150_000, 10_000), (100_000, 60_000)]):
        add_rank(program, rank, compute_ns, collective_ns)
    result = report(write_nsys(program, tmp_path))
    assert result.ranks.waiting_ms.tolist() == [0.05, 0, 0.05]
    assert result.ranks.holds_up_ms.tolist() == [0, 0.05, 0]
    assert result.rank_stages.query("stage == 'mlp'").ms_per_step.tolist() == [0.1, 0.15, 0.1]
    mlp = result.to_dict()["phases"]["decode"]["stages"][1]
    assert (mlp["median_ms"], mlp["slowest_ms"], mlp["slowest_rank"]) == (0.1, 0.15, "pid 101")
    assert render(result).endswith("Straggler: pid 101 computes +50.0% against the others' median.")
    assert "rank stage,layer/mlp" in render(result, "csv")


def test_a_rank_whose_host_is_late_straggles_too(tmp_path):
    program = add_rank(add_rank(Program(), 0, 100_000, 60_000), 1, 100_000, 10_000, idle_ns=50_000)
    first, second = report(write_nsys(program, tmp_path)).by_rank["decode"]
    assert (first.straggler, second.straggler) == (None, "joins collectives last, so the others wait 0.0500 ms")


def test_collectives_that_do_not_match_give_no_waiting_time(tmp_path):
    result = report(write_nsys(add_rank(add_rank(Program(), 0, 1000, 600), 1, 1000, 100, steps=3), tmp_path))
    assert [rank.waiting_ms for rank in result.by_rank["decode"]] == [None, None]
    assert "Waiting is blank" in render(result)


@pytest.mark.parametrize("seed", range(5))
def test_merged_summaries_equal_the_summary_of_merged_traces(tmp_path, seed):
    generator = random.Random(seed)
    for rank in range(3):
        program = Program()
        program.pid += rank * (seed % 2)  # ranks on different machines may have one process id
        for _ in range(generator.randrange(2 * (rank == 0), 4)):
            with program.range(generator.choice(["prefill", "decode bs=2", "decode bs=3"])):
                for stage in ("a", "b", "c"):
                    program.stage(stage, generator.randrange(1000, 9000), generator.choice([None, ALL_REDUCE]))
        program.stage("outside", 500 + rank)
        write_nsys(program, tmp_path, f"rank-{rank}")
    with ThreadPoolExecutor(1) as executor:
        same(report(tmp_path), report(tmp_path, executor=executor))


def test_only_a_summary_travels_back(tmp_path):
    program = Program()
    with program.range("decode"):
        for _ in range(1500):
            program.stage("mlp", 1000)
    sizes = []

    class Measuring(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            return super().submit(lambda: (sizes.append(len(pickle.dumps(done := function(*arguments)))), done)[1])

    with Measuring(1) as executor:
        assert report(write_nsys(program, tmp_path), executor=executor).totals["kernel"]["calls"] == 1500
    assert 0 < sizes[0] < 4000


def test_large_folders_are_read_in_local_processes(tmp_path, monkeypatch):
    expected = report(write_ranks(tmp_path, 3, slow=1))
    monkeypatch.setattr(reading, "PARALLEL_BYTES", 0)
    monkeypatch.setattr(reading, "read_sources", None)  # so nothing is read here
    same(expected, report(tmp_path))
    (tmp_path / "rank-01.sqlite").write_bytes((tmp_path / "rank-00.sqlite").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"rank-01\.sqlite"):
        report(tmp_path)


def test_64_ranks_on_a_dask_cluster(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    expected = report(write_ranks(tmp_path, 64, slow=41))
    local = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    options = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard": False}, **local}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        monkeypatch.chdir(tmp_path)  # the workers stay where they started
        with dask_cluster(cluster.scheduler_address) as executor:
            result = report(".", executor=executor)
        assert sum(prefix.state_counts["memory"] for prefix in cluster.scheduler.task_prefixes.values()) == 64
    assert json.loads(render(result, "json")) == json.loads(render(expected, "json"))
    assert result.ranks.dropna(subset="straggler")["rank"].tolist() == ["pid 141"]
    assert result.ranks.waiting_ms[0] == 0.05


def test_an_address_with_no_scheduler_is_one_line(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with (
            pytest.raises(InputError, match="no Dask scheduler answers"),
            dask_cluster("{}:{}".format(*deaf.getsockname())),
        ):
            pass


@needs_samples
def test_real_ranks_that_wait_for_one():
    ranks = report(SAMPLES / "kineto-rocm/ranks_merged_rccl.json.gz").by_rank["all"]
    assert [rank.rank for rank in ranks if rank.straggler] == ["rank 3"]
    moving = [rank.collective_ms - rank.waiting_ms for rank in ranks]
    assert moving == pytest.approx([3.59] * 4, abs=0.01)
