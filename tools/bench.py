"""Times Quern beside the llama-bench programs of llama.cpp and ik_llama.cpp, in alternating rounds.

Prints Markdown tables of medians. It builds no peer: give it native release builds.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from bench_chart import chart
from bench_results import FIRST_TOKEN, QUERN, Results, Sample, tables

IK_TUNED = "-rtr 1 -fa 0 -thp 1 -mqkv 1 -muge 1"


@dataclass(frozen=True)
class Trial:
    test: str
    engine: str
    setting: str
    command: list[str]


def speed_trials(options: argparse.Namespace, model: str, prompt: int, tokens: int) -> list[Trial]:
    test = f"prefill {prompt}" if prompt else f"decode {tokens}"
    shared = f"-p {prompt} -n {tokens} -t {options.threads} -r {options.repetitions} -o json"
    ours = f"{shared} --device {options.device} --limits"
    trials = [Trial(test, QUERN, "", [options.quern, "bench", model, *ours.split()])]
    for engine, program, fixed, settings in [
        ("llama.cpp", options.llama, "-mmp 0", ["-fa 1", "-fa 0"]),
        ("ik_llama.cpp", options.ik, "-mmp 0", ["-rtr 0", "-rtr 1", IK_TUNED]),
    ]:
        for setting in settings if program else []:
            flags = f"{shared} {fixed} {setting}".split()
            trials.append(Trial(test, engine, setting, [program, "-m", model, *flags]))
    return trials


def first_token_trials(options: argparse.Namespace, model: str) -> list[Trial]:
    """llama-bench stands in for a real run. That favours it: it sets a smaller cache aside."""
    ours = f"--raw -p Hello -n 1 -t {options.threads} --device {options.device}"
    trials = [Trial(FIRST_TOKEN, QUERN, "", [options.quern, "run", model, *ours.split()])]
    for setting in ["-mmp 1", "-mmp 0"] if options.llama else []:
        flags = f"-p 0 -n 1 -r 1 --no-warmup -t {options.threads} {setting}".split()
        trials.append(
            Trial(FIRST_TOKEN, "llama.cpp", setting, [options.llama, "-m", model, *flags])
        )
    return trials


def rounds(options: argparse.Namespace, model: str) -> Iterator[Trial]:
    tests = [
        speed_trials(options, model, prompt, tokens)
        for prompt, tokens in [(options.prompt, 0), (0, options.tokens)]
        if prompt or tokens
    ]
    if options.first_token:
        tests.append(first_token_trials(options, model))
    for trials in tests:
        for number in range(options.rounds):
            # Each round starts with another program, so that none always follows the same one.
            first = number % len(trials)
            yield from trials[first:] + trials[:first]


def run(command: list[str]) -> tuple[str, float, int]:
    """The output, the seconds from start to exit, and the peak of resident bytes."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        start = time.perf_counter()
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if child.returncode != 0:
            said = err.read()[-2000:].decode(errors="replace")
            sys.exit(f"{said}\nbench: {shlex.join(command)} ended with {child.returncode}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return out.read().decode(errors="replace"), seconds, peak


def measure(name: str, trial: Trial) -> Sample:
    output, seconds, peak = run(trial.command)
    reported = {} if trial.test == FIRST_TOKEN else json.loads(output)[0]
    # Quern knows its peak from before it measured the limits, which takes memory of its own.
    peak = reported.get("peak_bytes", peak)
    sample = Sample(name, trial.test, trial.engine, trial.setting, seconds, peak, reported)
    figure = f"{sample.speed:.1f} tokens/s" if reported else f"{seconds:.2f} s"
    print(f"{name}, {trial.test}, {sample.contender}: {figure}", file=sys.stderr)
    return sample


def warm_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass


def benchmark(options: argparse.Namespace) -> Results:
    results = Results(options.threads, options.rounds, {}, [])
    for name, path in options.models:
        results.file_bytes[name] = path.stat().st_size
        warm_page_cache(path)
        for trial in rounds(options, str(path)):
            results.samples.append(measure(name, trial))
            # Saved as it grows: a peer that fails after half an hour loses nothing.
            options.json.write_text(json.dumps(asdict(results), indent=1) + "\n")
    return results


def named_model(argument: str) -> tuple[str, Path]:
    name, _, file = ("", "", argument) if Path(argument).is_file() else argument.partition("=")
    if not Path(file).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {file or argument}")
    return name or Path(file).stem, Path(file)


def program(argument: str) -> str:
    if not (Path(argument).is_file() and os.access(argument, os.X_OK)):
        raise argparse.ArgumentTypeError(f"there is no program {argument}")
    return str(Path(argument).absolute())


def parse_options() -> argparse.Namespace:
    build = Path(__file__).resolve().parents[1] / "build"
    parser = argparse.ArgumentParser("./dev bench", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", type=named_model, metavar="[NAME=]FILE.gguf")
    add("--quern", type=program, help="the quern program (default: the one just built)")
    add("--llama", type=program, help="llama.cpp's llama-bench")
    add("--ik", type=program, help="ik_llama.cpp's llama-bench")
    add("--device", default="auto", help="Quern's device, such as cpu:avx2 (default: auto)")
    add("-t", "--threads", type=int, default=2, help="(default: 2)")
    add("-p", "--prompt", type=int, default=512, help="tokens to read, or 0 (default: 512)")
    add("-n", "--tokens", type=int, default=64, help="tokens to generate, or 0 (default: 64)")
    add("--rounds", type=int, default=5, help="(default: 5)")
    add("-r", "--repetitions", type=int, default=1, help="in each run (default: 1)")
    add("--first-token", action="store_true", help="also time a one-token run, start to exit")
    add("--json", type=Path, default=build / "bench.json", help="(default: build/bench.json)")
    add("--svg", type=Path, default=build / "bench.svg", help="(default: build/bench.svg)")
    add("--redraw", action="store_true", help="measure nothing; report the figures in --json")
    options = parser.parse_args()
    if not options.redraw and not (options.models and (options.llama or options.ik)):
        parser.error("give at least one GGUF file, and --llama or --ik")
    if len(dict(options.models)) < len(options.models):
        parser.error("two models have the same name: write them as NAME=FILE.gguf")
    if min(options.threads, options.rounds, options.repetitions) < 1:
        parser.error("--threads, --rounds and --repetitions must be at least 1")
    if not (options.prompt or options.tokens or options.first_token):
        parser.error("there is nothing to measure")
    return options


def main() -> None:
    options = parse_options()
    try:
        results = Results.load(options.json) if options.redraw else benchmark(options)
        print(tables(results))
        if results.races():
            options.svg.write_text(chart(results), encoding="utf-8")
            print(f"bench: the chart is in {options.svg}", file=sys.stderr)
        print(f"bench: every run's figures are in {options.json}", file=sys.stderr)
    except (OSError, ValueError) as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
