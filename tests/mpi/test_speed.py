import json
import subprocess

import pytest
from jobs import BINARY, output_of

ROUNDS = 5


def test_two_ranks_serve_eight_sequences_faster_than_one(loopback, dense):
    bench = ["bench", dense, "--device=cpu", "-t", "1", "-p", "0", "-n", "24", "--parallel=8", "-r", "1"]
    bench += ["-o", "json"]

    def speed(said):
        return json.loads(said)[0]["avg_ts"]

    # Other programs only ever slow a round down, so the best of each counts.
    one = two = 0
    for _ in range(ROUNDS):
        one = max(one, speed(output_of([BINARY, *bench])))
        two = max(two, speed(output_of(loopback.command(2, *bench))))
    print(f"one rank: {one:.1f} tokens/s; two: {two:.1f}, {two / one:.2f} times as fast")
    if two < 1.6 * one:
        pair = [subprocess.Popen([BINARY, *bench], stdout=subprocess.PIPE) for _ in range(2)]
        apart = sum(speed(each.communicate()[0]) for each in pair) / one
        if apart < 1.85:
            pytest.skip(f"two independent processes are only {apart:.2f} times as fast as one here")
    assert two >= 1.6 * one
