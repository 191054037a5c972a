import os
import subprocess
import sys

import jobs
import pytest

import models


def generated(path, *options):
    maker = jobs.ROOT / "tools/make_model.py"
    subprocess.run([sys.executable, maker, "qwen3-30b-a3b", path, *options], check=True)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mpi")


@pytest.fixture(scope="session")
def tiny(folder):
    return models.write_random_model(folder / "tiny.gguf", layers=6)


@pytest.fixture(scope="module")
def mixture(folder):
    """5 GB."""
    yield from generated(folder / "mixture.gguf", "--layers=12")


@pytest.fixture(scope="module")
def frugal(folder):
    """Ranks on one machine share its memory. These experts are limited by arithmetic instead."""
    yield from generated(folder / "frugal.gguf", "--layers=24", "--experts=iq2_xxs")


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
