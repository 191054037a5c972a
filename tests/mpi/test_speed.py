import json
import subprocess

import pytest
from jobs import BINARY, output_of

ROUNDS = 3


def speed(said):
    return json.loads(said)[0]["avg_ts"]


def test_two_ranks_serve_eight_sequences_faster_than_one(loopback, frugal):
    def bench(sequences):
        test = f"-p 0 -n 48 --parallel {sequences} -r 1 --device cpu -t 1 -o json"
        return ["bench", frugal, *test.split()]

    # Other programs only ever slow a round down, so the best of each counts.
    one = two = 0
    for _ in range(ROUNDS):
        one = max(one, speed(output_of([BINARY, *bench(8)])))
        two = max(two, speed(output_of(loopback.command(2, *bench(8)))))
    print(f"one rank: {one:.1f} tokens/s; two: {two:.1f}, {two / one:.2f} times as fast")
    if two < 1.6 * one:
        # Two whole models with four sequences each do the same work, and never wait for each other.
        pair = [subprocess.Popen([BINARY, *bench(4)], stdout=subprocess.PIPE) for _ in range(2)]
        apart = sum(speed(each.communicate()[0]) for each in pair)
        if two >= 0.8 * apart:
            pytest.skip(
                f"this machine gave two processes {apart / one:.2f}, and ranks {two / one:.2f}"
            )
    assert two >= 1.6 * one
