import os
import subprocess
import sys

import jobs
import pytest

import models


def generated(folder, shape, layers):
    path = folder / f"{shape}.gguf"
    maker = jobs.ROOT / "tools/make_model.py"
    subprocess.run([sys.executable, maker, shape, path, f"--layers={layers}"], check=True)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mpi")


@pytest.fixture(scope="session")
def tiny(folder):
    return models.write_random_model(folder / "tiny.gguf", layers=6)


@pytest.fixture(scope="session")
def dense(folder):
    yield from generated(folder, "llama-3.2-1b", 16)


@pytest.fixture(scope="session")
def mixture(folder):
    """5 GB."""
    yield from generated(folder, "qwen3-30b-a3b", 12)


@pytest.fixture(scope="session")
def loopback():
    return jobs.Network(jobs.over_tcp("lo"))


@pytest.fixture(scope="session")
def namespaces(folder):
    if os.geteuid() != 0:
        pytest.skip("only root can make network namespaces")
    with jobs.namespaces(3, folder) as network:
        yield network


@pytest.fixture(params=["loopback", "namespaces"])
def network(request):
    return request.getfixturevalue(request.param)
