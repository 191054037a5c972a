"""The side-by-side benchmark reads both programs' reports. It says nothing here about speed."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

from conftest import BINARY

TOOL = Path(__file__).resolve().parents[2] / "tools/bench.py"


def test_the_table_and_the_chart_follow_from_the_runs(quern, smollm, llama_cpp, tmp_path):
    model, figures, chart = tmp_path / "m.gguf", tmp_path / "bench.json", tmp_path / "bench.svg"
    quern("convert", smollm, model, "--type", "q8_0")
    tool = [sys.executable, TOOL, "--json", figures, "--svg", chart]
    programs = ["--quern", BINARY, "--llama", llama_cpp / "llama-bench", f"a<b={model}"]
    tests = ["-p", "0", "-n", "2", "--rounds", "2", "--first-token"]
    printed = subprocess.check_output(tool + programs + tests, text=True)

    runs = [run for run in json.loads(figures.read_text())["samples"] if run["test"] == "decode 2"]
    assert [run["setting"] for run in runs] == ["", "-fa 1", "-fa 0", "-fa 1", "-fa 0", ""]
    assert all(run["reported"]["n_gen"] == 2 and run["peak_bytes"] > 100e6 for run in runs)
    ours, *theirs = (
        median(run["reported"]["avg_ts"] for run in runs if run["setting"] == setting)
        for setting in ["", "-fa 1", "-fa 0"]
    )
    lead = f"{ours / max(theirs):.2f}"
    assert f"| decode 2 | {ours:.1f} | {theirs[0]:.1f} | {theirs[1]:.1f} | {lead} |" in printed
    assert "| a<b | first token |" in printed
    assert f"{ours:.1f} ({lead}×)" in ElementTree.parse(chart).getroot().itertext()
    assert subprocess.check_output([*tool, "--redraw"], text=True) == printed
