# shellcheck shell=bash disable=SC2154
# ./dev test mpi [PYTEST_ARGS]. The tests across network namespaces need root.
build
need python3-venv:python openmpi-bin:open-mpi iproute2:
need_python mpi
PYTHONPATH=$root/tests/server "$cache/mpi/bin/python" -m pytest "$root/tests/mpi" "$@"
