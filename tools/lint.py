"""Checks the project's sources. `./dev lint` installs the tools and runs this."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/release"
SOURCE_FOLDERS = ["src", "apps", "include", "bindings", "examples", "tests", "benchmarks", "tools"]
SCRIPTS = ["dev", ".ci/run", "tests/fuzz/run"]

BACKENDS = ["reference", "cpu", "cuda", "opencl", "metal"]
# A room may include those listed for it, and whatever they may include.
ROOMS = {
    "base": [],
    "quant": ["base"],
    "gguf": ["quant"],
    "plan": ["quant"],
    "models": ["plan", "gguf"],
    "backends/reference": ["plan"],
    "backends/cpu": ["plan"],
    "backends/cuda": ["backends/cpu"],
    "backends/portable": ["plan"],
    "backends/metal": ["backends/portable", "conformance"],
    "backends/opencl": ["backends/portable", "conformance"],
    "conformance": ["plan", "backends/reference"],
    "text": ["gguf"],
    "state": ["plan"],
    "cluster": ["plan"],
    "engine": ["models", "text", "state", "cluster", *(f"backends/{name}" for name in BACKENDS)],
    "hub": ["models", "text"],
    "kernels": ["backends/cpu", "backends/cuda"],
    "api": ["engine", "hub"],
    "server": ["engine"],
    "cli": ["engine", "hub", "conformance", "server"],
}

# Patterns of the files that clang-tidy cannot parse, each with the reason.
UNPARSED = {"*.cu": "it cannot read nvcc's commands"}
# Patterns of the files that are compiled only where a toolchain is found.
OPTIONAL = {
    "src/backends/cuda/*": "CUDA",
    "src/kernels/cuda/*": "CUDA",
    "tests/cuda/*": "CUDA",
    "src/backends/metal/*.mm": "Objective-C++",
    "tests/metal/*": "Objective-C++",
    "tests/arm/kleidiai_product.cpp": "KleidiAI",
    "benchmarks/*": "Google Benchmark",
}
# Patterns of the files that only Arm compiles, or that have other code there. `./dev test arm`
# gives them to clang-tidy with the cross build's commands.
ARM = [
    "src/backends/cpu/kernels/arm/*",
    "src/backends/cpu/kernels/sme/*",
    "src/backends/cpu/features.cpp",
    "src/backends/cpu/tiers.cpp",
    "tests/arm/*",
]


def is_for_arm(file: Path) -> bool:
    return any(fnmatch(str(file), pattern) for pattern in ARM)


def room_of(path: str) -> str | None:
    """The room of a path as an include spells it."""
    return next((room for room in ROOMS if path.startswith(room + "/")), None)


def reachable(room: str) -> set[str]:
    return {room}.union(*map(reachable, ROOMS[room]))


def wrong_includes(file: Path) -> Iterator[str]:
    room = room_of("/".join(file.parts[1:]))
    if room is None:
        yield f"{file}: its room is not in the table of tools/lint.py"
        return
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
        if not (found := re.match(r'\s*#\s*include\s*(["<])([^">]+)', line)):
            continue
        bracket, path = found.groups()
        target = room_of(path)
        if path.startswith("quern/"):
            continue
        if ".." in Path(path).parts or (target is None and bracket == '"'):
            yield f"{file}:{number}: spell {path} from its room on, as in base/error.h"
        elif target is not None and target not in reachable(room):
            yield f"{file}:{number}: {room} may not include {target}"


def report(check: str, files: Sequence[Path], findings: Sequence[str]) -> bool:
    findings = [finding for finding in findings if finding]
    print(*findings, f"{check}, {len(files)} files: {'FAILED' if findings else 'ok'}", sep="\n")
    sys.stdout.flush()
    return not findings


def complaints(*command: str | Path) -> str:
    """What a command printed if it failed, else nothing."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return ""
    return (done.stdout + done.stderr).strip() or f"{command[0]} ended with {done.returncode}"


def check_with(command: Sequence[str], files: Sequence[Path]) -> bool:
    return report(" ".join(command), files, [complaints(*command, *files)] if files else [])


def llvm(tool: str) -> str:
    """Debian puts the version into the name; Homebrew and Fedora do not."""
    return f"{tool}-22" if shutil.which(f"{tool}-22") else tool


def commands_by_file(build: Path) -> Iterator[dict[str, str]]:
    """Takes the folders' units apart again, so that each file must also compile alone."""
    for command in json.loads((build / "compile_commands.json").read_text()):
        unit = Path(command["file"])
        if unit.parent.name != "Unity":
            yield command
            continue
        flags = command["command"].rpartition(" -c ")[0]
        for file in re.findall(r'#include "(.+)"', unit.read_text(encoding="utf-8")):
            yield command | {"file": file, "command": f"{flags} -c {shlex.quote(file)}"}


def check_tidy(files: Sequence[Path], jobs: int, build: Path = BUILD) -> bool:
    commands = list(commands_by_file(build))
    database = build / "lint"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps(commands))
    compiled = {Path(command["file"]).resolve() for command in commands}

    def tidy(file: Path) -> str:
        for pattern, reason in UNPARSED.items():
            if fnmatch(str(file), pattern):
                print(f"clang-tidy skips {file}: {reason}")
                return ""
        if file.resolve() not in compiled:
            if build == BUILD and is_for_arm(file):
                print(f"clang-tidy leaves {file} to ./dev test arm")
                return ""
            for pattern, toolchain in OPTIONAL.items():
                if fnmatch(str(file), pattern):
                    print(f"clang-tidy skips {file}: this build has no {toolchain}")
                    return ""
            return f"{file}: no target compiles it; build it, or give the reason in tools/lint.py"
        # The commands are GCC's, with warnings that clang may not know.
        lenient = "--extra-arg=-Wno-unknown-warning-option"
        return complaints(llvm("clang-tidy"), "-p", database, "--quiet", lenient, file)

    with ThreadPoolExecutor(jobs) as pool:
        return report("clang-tidy", files, list(pool.map(tidy, files)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="files or folders (default: all)")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--quick", action="store_true", help="leave clang-tidy out")
    parser.add_argument("--arm", action="store_true", help="only clang-tidy, in the cross build")
    options = parser.parse_args()
    for path in options.paths:
        if not (path.exists() and path.resolve().is_relative_to(ROOT)):
            parser.error(f"{path} is not in the project")
    chosen = [path.resolve().relative_to(ROOT) for path in options.paths]

    os.chdir(ROOT)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    files = sorted(file for folder in SOURCE_FOLDERS for file in Path(folder).rglob("*"))
    files += [Path(script) for script in SCRIPTS if Path(script) not in files]
    files = [file for file in files if not chosen or any(map(file.is_relative_to, chosen))]
    cpp = [file for file in files if file.suffix in (".cpp", ".c", ".mm", ".h", ".cu", ".cuh")]
    rooms = [file for file in cpp if file.parts[0] in ("src", "apps")]
    scripts = [file for file in files if file.suffix == ".sh" or str(file) in SCRIPTS]
    python = [file for file in files if file.suffix == ".py"]

    if options.arm:
        sources = [file for file in cpp if file.suffix == ".cpp" and is_for_arm(file)]
        return 0 if check_tidy(sources, options.jobs, ROOT / "build/arm") else 1

    results = [
        report("includes", rooms, [line for file in rooms for line in wrong_includes(file)]),
        check_with([llvm("clang-format"), "--dry-run", "--Werror"], cpp),
        check_with(["ruff", "check"], python),
        check_with(["ruff", "format", "--check"], python),
        check_with(["mypy"], [file for file in python if file.parts[0] != "tests"]),
        check_with(["shellcheck"], scripts),
    ]
    if not options.quick:
        sources = [file for file in cpp if file.suffix in (".cpp", ".cu", ".mm")]
        results.append(check_tidy(sources, options.jobs))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
