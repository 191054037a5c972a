"""Several ranks, or a budget, give the bits of one process and hold no more than they should."""

import json
import re
import sys

import pytest
from jobs import BINARY, finish, output_of

# Runs a command, and then says how much memory it had at most, mapped pages included.
MEASURE = """
import os, resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
print(f"peak of {os.environ.get('OMPI_COMM_WORLD_RANK', 0)}: {peak}\\n", end="")
sys.exit(status)
"""
TOKENS = ",".join(str(7919 * i % 150000) for i in range(1, 42))


def measured_logits(command, path):
    """The logits that `command` writes, and the peak of each rank."""
    at = command.index(BINARY)
    measured = [*command[:at], sys.executable, "-c", MEASURE, *command[at:]]
    said = output_of([*measured, "--device", "cpu", "--tokens", TOKENS, "--chunk", 20, "-o", path])
    return path.read_bytes(), [int(peak) for peak in re.findall(r"peak of \d+: (\d+)", said)]


@pytest.fixture(scope="module")
def alone(mixture, folder):
    logits, (peak,) = measured_logits([BINARY, "logits", mixture], folder / "alone.npy")
    assert peak > mixture.stat().st_size > 4.9e9
    return logits, peak


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_rank_holds_its_share_of_the_same_answer(network, ranks, mixture, alone, tmp_path):
    logits, peaks = measured_logits(network.command(ranks, "logits", mixture), tmp_path / "o.npy")
    assert logits == alone[0]
    assert peaks == pytest.approx([alone[1] / ranks] * ranks, rel=0.3)


def test_experts_are_read_on_demand_within_the_budget(mixture, alone, tmp_path):
    command = [BINARY, "logits", mixture, "--memory", "2G"]
    logits, (peak,) = measured_logits(command, tmp_path / "o.npy")
    assert logits == alone[0]
    assert peak <= 2 << 30

    # Long steps fill the scratch too.
    bench = [BINARY, "bench", mixture, "--device", "cpu", "--memory", "2G", "-n", 8, "-r", 1]
    for result in json.loads(output_of([*bench, "-o", "json"])):
        assert 1.5 * (1 << 30) < result["peak_bytes"] <= 2 << 30
        assert 0 < result["expert_hit_rate"] < 1
        assert result["expert_bytes_moved_per_token"] > 0


def test_ranks_with_budgets_read_their_experts_on_demand(loopback, mixture, alone, tmp_path):
    command = loopback.command(2, "logits", mixture, "--memory", "1G")
    logits, peaks = measured_logits(command, tmp_path / "o.npy")
    assert logits == alone[0]
    assert max(peaks) <= 1 << 30


@pytest.mark.parametrize("ranks", [2, 3])
def test_run_answers_once_as_one_process_does(network, ranks, tiny):
    arguments = ["run", tiny, "--device", "cpu", "-p", "hello " * 300, "-n", 80, "--seed", 3]
    expected = output_of([BINARY, *arguments])
    assert len(expected) > 80
    assert output_of(network.command(ranks, *arguments)) == expected


def test_a_plain_quern_needs_no_mpi():
    assert "mpi" not in finish(["ldd", BINARY]).stdout
