"""The figures of a side-by-side benchmark, and their Markdown tables."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Self

QUERN = "Quern"
FIRST_TOKEN = "first token"


@dataclass(frozen=True)
class Sample:
    """One run of one program."""

    model: str
    test: str
    engine: str
    setting: str
    seconds: float
    peak_bytes: int
    reported: dict[str, Any]  # the program's own JSON

    @property
    def contender(self) -> str:
        return f"{self.engine} `{self.setting}`" if self.setting else self.engine

    @property
    def speed(self) -> float:
        return float(self.reported["avg_ts"])


@dataclass(frozen=True)
class Race:
    """All runs of one test on one model."""

    model: str
    test: str
    samples: list[Sample]

    def medians(self, figure: Callable[[Sample], float]) -> dict[str, float]:
        return {
            name: median(figure(sample) for sample in self.samples if sample.contender == name)
            for name in unique(sample.contender for sample in self.samples)
        }

    def best_speeds(self) -> dict[str, float]:
        """Each engine's median at its best setting."""
        speeds = self.medians(lambda sample: sample.speed)
        best: dict[str, float] = {}
        for sample in self.samples:
            best[sample.engine] = max(best.get(sample.engine, 0), speeds[sample.contender])
        return best

    def lead(self) -> float:
        peers = self.best_speeds()
        return peers.pop(QUERN) / max(peers.values())

    def share_of_limit(self) -> str:
        shares = [share for sample in self.samples if (share := sample.reported.get("limit_share"))]
        return f"{median(shares):.0%}" if shares else "none"


@dataclass(frozen=True)
class Results:
    threads: int
    rounds: int
    file_bytes: dict[str, int]
    samples: list[Sample]

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        return cls(**saved | {"samples": [Sample(**sample) for sample in saved["samples"]]})

    def races(self, first_token: bool = False) -> list[Race]:
        runs: dict[tuple[str, str], list[Sample]] = {}
        for sample in self.samples:
            if (sample.test == FIRST_TOKEN) == first_token:
                runs.setdefault((sample.model, sample.test), []).append(sample)
        return [Race(model, test, samples) for (model, test), samples in runs.items()]

    def conditions(self) -> str:
        ours = [sample.reported for sample in self.samples if sample.engine == QUERN]
        machine = [f"{run['cpu_info']}, {run['device']}" for run in ours if run][:1]
        return ", ".join([*machine, f"{self.threads} threads, median of {self.rounds} rounds"])


def unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def table(title: str, races: Sequence[Race], cells: Callable[[Race], dict[str, str]]) -> str:
    rows = [{"Model": race.model, "Test": race.test} | cells(race) for race in races]
    columns = unique(column for row in rows for column in row)
    lines = [columns, ["---"] * 2 + ["---:"] * (len(columns) - 2)]
    lines += [[row.get(column, "") for column in columns] for row in rows]
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines)])


def tables(results: Results) -> str:
    def speed(race: Race) -> dict[str, str]:
        cells = {name: f"{rate:.1f}" for name, rate in race.medians(lambda s: s.speed).items()}
        lead, share = f"{race.lead():.2f}", race.share_of_limit()
        return cells | {"Times the best peer": lead, "Share of the limit": share}

    def seconds(race: Race) -> dict[str, str]:
        return {name: f"{time:.2f}" for name, time in race.medians(lambda s: s.seconds).items()}

    def memory(race: Race) -> dict[str, str]:
        sizes = {"File": results.file_bytes[race.model]} | race.medians(lambda s: s.peak_bytes)
        return {name: f"{size / 2**20:.0f}" for name, size in sizes.items()}

    speeds, starts = results.races(), results.races(first_token=True)
    parts = [
        ("Tokens a second:", speeds, speed),
        ("Peak resident memory in MiB:", speeds, memory),
        ("Seconds from start to exit of a one-token run, with a warm page cache:", starts, seconds),
        ("Peak resident memory of that run in MiB:", starts, memory),
    ]
    return "\n\n".join([results.conditions() + ".", *(table(*part) for part in parts if part[1])])
