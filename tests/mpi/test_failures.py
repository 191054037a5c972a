"""A job that cannot work ends soon, with its cause, and leaves nothing behind."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from jobs import BINARY, Job, call, finish

import models

ENDLESS = json.dumps({"prompt": "a", "max_tokens": 30000, "ignore_eos": True, "stream": True})


@pytest.fixture
def own_model(tiny, tmp_path):
    """Its path tells this test's processes from all others."""
    return Path(shutil.copy(tiny, tmp_path))


def assert_fails_with_the_job(job, harm, with_mpirun=True):
    with job.stream(ENDLESS) as client:
        assert "choices" in json.loads(client.stdout.readline())
        harm()
        assert job.seconds_until_gone(with_mpirun) < 10, job.log()
        last = json.loads(client.stdout.readlines()[-1])
    assert job.process.returncode != 0
    assert "rank" in last["error"]["message"], job.log()


@pytest.mark.parametrize(("ranks", "victim"), [(2, 1), (3, 1)])
def test_a_killed_rank_fails_the_open_requests(network, ranks, victim, own_model, tmp_path):
    with Job(network, ranks, own_model, tmp_path / "log") as job:
        assert_fails_with_the_job(job, lambda: os.kill(job.ranks()[victim], signal.SIGKILL))


def test_the_others_end_with_rank_0(loopback, own_model, tmp_path):
    with Job(loopback, 3, own_model, tmp_path / "log") as job:
        os.kill(job.ranks()[0], signal.SIGKILL)
        assert job.seconds_until_gone() < 10


def test_a_frozen_rank_is_taken_for_dead(loopback, own_model, tmp_path):
    with Job(loopback, 2, own_model, tmp_path / "log") as job:
        assert_fails_with_the_job(job, lambda: os.kill(job.ranks()[1], signal.SIGSTOP))
        assert "rank 1 has been silent" in job.log()


def test_a_machine_that_drops_off_the_network_is_too(namespaces, own_model, tmp_path):
    cable = ("ip", "-n", namespaces.hosts[1], "link", "set", "eth0")
    with Job(namespaces, 2, own_model, tmp_path / "log") as job:
        try:
            # mpirun itself goes on waiting for its daemon there.
            assert_fails_with_the_job(job, lambda: call(*cable, "down"), with_mpirun=False)
        finally:
            call(*cable, "up")


def test_an_idle_job_stays_up_and_takes_no_time(loopback, own_model, tmp_path):
    def seconds_taken(job):
        stats = [Path(f"/proc/{each}/stat").read_text().split() for each in job.ranks().values()]
        return sum(int(stat[13]) + int(stat[14]) for stat in stats) / os.sysconf("SC_CLK_TCK")

    with Job(loopback, 3, own_model, tmp_path / "log") as job:
        before = seconds_taken(job)
        time.sleep(7)
        assert seconds_taken(job) - before < 0.7
        with job.stream(json.dumps({"prompt": "a", "max_tokens": 3, "stream": True})) as client:
            assert json.loads(client.stdout.readlines()[-1])["choices"][0]["finish_reason"]


def test_ranks_refuse_different_files(loopback, tiny, tmp_path):
    other = models.write_random_model(tmp_path / "other.gguf", layers=6, padding=1)
    for second, cause in [(other, "rank 1 has another model file"), ("./none.gguf", "rank 1: ")]:
        first = [*loopback.mpirun(), "-n", 1, BINARY, "bench", tiny]
        done = finish([*first, ":", "-n", 1, BINARY, "bench", second])
        assert (done.returncode, done.stdout) == (1, "")
        assert cause in done.stderr
