"""Fixtures for the tests that hold the built `quern` command to software that we did not write."""

import os
import subprocess
from pathlib import Path

import pytest

BUILD = Path(__file__).resolve().parents[2] / "build"
BINARY = Path(os.environ.get("QUERN_BINARY", BUILD / "release/bin/quern"))


@pytest.fixture(scope="session")
def quern():
    """Runs the command: `quern(*args, input=None, check=True, env=None)`.

    `env` adds to the environment. Output is text, with line ends as they were written.
    """
    assert BINARY.is_file(), f"{BINARY} is missing: run ./dev build"

    def run(*args, input=None, check=True, env=None):
        done = subprocess.run(
            [BINARY, *map(str, args)],
            input=input.encode() if isinstance(input, str) else input or b"",
            capture_output=True,
            env=os.environ | {"XDG_CACHE_HOME": BUILD / "oracle-cache"} | (env or {}),
            timeout=600,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        allowed = (0,) if check else (0, 1, 2)
        assert done.returncode in allowed, f"quern {args}: status {done.returncode}\n{done.stderr}"
        return done

    return run


@pytest.fixture(scope="session")
def smollm():
    """The folder of a small trained checkpoint."""
    from huggingface_hub import snapshot_download

    patterns = ["*.safetensors", "*config.json", "token*.json", "special_tokens_map.json"]
    patterns += ["vocab.json", "merges.txt"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs."""
    folder = Path(os.environ.get("QUERN_LLAMA_CPP", ""))
    assert (folder / "llama-quantize").is_file(), "QUERN_LLAMA_CPP must name llama.cpp's bin folder"
    return folder.resolve()


@pytest.fixture(scope="session")
def outside_data():
    """Published templates and vocabularies, which belong to others and are not in this project."""
    if not os.environ.get("QUERN_TEST_DATA"):
        pytest.skip("QUERN_TEST_DATA does not name a folder of published test data")
    return Path(os.environ["QUERN_TEST_DATA"]).resolve()
