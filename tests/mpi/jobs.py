"""Starts jobs under mpirun, on loopback or across network namespaces."""

import contextlib
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from harness import PATIENCE, wait_until

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("QUERN_BINARY", ROOT / "build/release/bin/quern"))
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
# A range that is set aside for tests, and that exists only within the namespaces.
SUBNET = "198.18.0"

# mpirun calls this in place of ssh. Open MPI tells machines apart by their names.
AGENT = """#!/bin/sh
host=$1; shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
"""

# It runs where rank 0 listens, and prints each event as it comes.
CLIENT = """
import json, sys, urllib.request
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for line in direct.open(sys.argv[1], sys.argv[2].encode()):
    if line.startswith(b"data: {"):
        print(line[6:].decode().strip(), flush=True)
"""


def call(*words):
    subprocess.run([*map(str, words)], check=True, capture_output=True)


@dataclass
class Network:
    options: list[str]
    hosts: list[str] = field(default_factory=list)

    def on_first_host(self):
        return ["ip", "netns", "exec", self.hosts[0]] if self.hosts else []

    def mpirun(self):
        return [*self.on_first_host(), *MPIRUN, *self.options]

    def command(self, ranks, *arguments):
        hosts = ["-H", ",".join(self.hosts[:ranks])] if self.hosts else []
        return [*self.mpirun(), *hosts, "-n", str(ranks), BINARY, *map(str, arguments)]


def over_tcp(interface):
    settings = {"btl": "self,tcp", "btl_tcp_if_include": interface, "oob_tcp_if_include": interface}
    return [word for pair in settings.items() for word in ("--mca", *pair)]


@contextlib.contextmanager
def namespaces(count, folder):
    """Hosts on a bridge, which is itself in a namespace, so that nothing else is touched."""
    switch, *hosts = (f"quern-{os.getpid()}-{i}" for i in range(count + 1))
    with contextlib.ExitStack() as undo:
        for name in (switch, *hosts):
            call("ip", "netns", "add", name)
            undo.callback(call, "ip", "netns", "delete", name)
        call("ip", "-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for i, host in enumerate(hosts, 1):
            cable = ("type", "veth", "peer", "name", "eth0", "netns", host)
            call("ip", "-n", switch, "link", "add", f"port{i}", "up", "master", "bridge0", *cable)
            call("ip", "-n", host, "address", "add", f"{SUBNET}.{i}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                call("ip", "-n", host, "link", "set", device, "up")
        agent = folder / "agent"
        agent.write_text(AGENT)
        agent.chmod(0o755)
        launch = ["--mca", "plm_rsh_agent", str(agent), "--mca", "plm_rsh_no_tree_spawn", "1"]
        yield Network(over_tcp("eth0") + launch, hosts)


def finish(command):
    return subprocess.run(
        [*map(str, command)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=PATIENCE,
    )


def output_of(command):
    done = finish(command)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Job:
    """`quern serve` on several ranks."""

    def __init__(self, network, ranks, model, log):
        self.network = network
        self.model = model
        self._log = log
        with log.open("wb") as out:
            command = network.command(ranks, "serve", model, "--port", 0, "--device", "cpu")
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=out)

    def __enter__(self):
        ready = lambda: re.search(r"ready at (\S+):", self.log())  # noqa: E731
        wait_until(lambda: ready() or self.process.poll() is not None)
        assert ready(), self.log()
        self.url = ready()[1]
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for process in self.ranks().values():
            os.kill(process, 9)

    def log(self):
        return self._log.read_text(errors="replace")

    def ranks(self):
        """The processes that are still there, by rank."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.fsencode(self.model) not in (folder / "cmdline").read_bytes():
                    continue
                rank = re.search(rb"OMPI_COMM_WORLD_RANK=(\d+)", (folder / "environ").read_bytes())
                if rank:
                    found[int(rank[1])] = int(folder.name)
        return found

    def stream(self, body):
        client = [sys.executable, "-c", CLIENT, f"{self.url}/v1/completions", body]
        return subprocess.Popen(
            [*self.network.on_first_host(), *client], stdout=subprocess.PIPE, text=True
        )

    def seconds_until_gone(self, with_mpirun=True):
        start = time.monotonic()
        wait_until(lambda: not self.ranks(), 30)
        if with_mpirun:
            self.process.wait(30)
        return time.monotonic() - start
