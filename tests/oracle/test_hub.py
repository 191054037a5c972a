"""`quern pull`, `list` and `rm`, and the cache behind every MODEL argument."""

import json
import os
import random
import subprocess
import time
from pathlib import Path

import gguf
import numpy as np
import pytest
from conftest import BINARY
from mock_hub import MockHub
from safetensors.numpy import save
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

DATA = random.Random(1).randbytes(300_000)
TOKEN = "hf_made_up_for_this_test"


@pytest.fixture
def hub():
    with MockHub() as server:
        server.files = {"README.md": b"#", "m-Q8_0.gguf": DATA[:999], "m-Q4_K_M.gguf": DATA}
        yield server


@pytest.fixture
def env(hub, tmp_path):
    unset = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"]
    unset += ["TRANSFORMERS_OFFLINE", "http_proxy", "all_proxy", "ALL_PROXY"]
    unset += ["https_proxy", "HTTPS_PROXY"]
    own = {"XDG_CACHE_HOME": tmp_path, "HF_HOME": tmp_path / "hf", "HF_ENDPOINT": hub.url + "/"}
    return dict.fromkeys([*unset, "no_proxy", "NO_PROXY"], "") | own


@pytest.fixture
def run(quern, env):
    return lambda *args, **options: quern(*args, env=env, **options)


def pull(run, *args):
    return Path(run("pull", *(args or ["own/repo"])).stdout.strip())


def refusal(run, *args):
    done = run(*args, check=False)
    assert done.returncode == 1, done.stderr
    return done.stderr.splitlines()[-1]


def stored(tmp_path):
    """The names of the files in the cache, without its own records."""
    files = [path.name for path in (tmp_path / "quern").rglob("*") if path.is_file()]
    return sorted(name for name in files if name not in ("index.json", "lock"))


def test_pulls_the_default_quant_or_the_named_one(run, hub):
    assert pull(run).read_bytes() == DATA
    assert pull(run, "hf.co/Own/Repo:q8_0").read_bytes() == DATA[:999]
    assert pull(run, "own/repo:Q4_K_M") == pull(run)
    assert hub.downloads() == [("m-Q4_K_M.gguf", None), ("m-Q8_0.gguf", None)]
    assert "choose from q4_k_m, q8_0" in refusal(run, "pull", "own/repo:Q5_0")
    assert "own/other (status 404)" in refusal(run, "pull", "own/other")


def test_pulls_all_shards(run, hub):
    hub.files = {f"é #/m-Q6_K-0000{n}-of-00003.gguf": DATA[n:99] for n in (3, 1, 2)}
    first = pull(run)
    assert first.name == "m-Q6_K-00001-of-00003.gguf"
    assert {f"é #/{path.name}": path.read_bytes() for path in first.parent.iterdir()} == hub.files


def test_remote_names_stay_in_the_cache(run, hub, tmp_path):
    hub.files = {"../../../../m-Q4_0.gguf": DATA, f"{tmp_path}/m-Q8_0.gguf": DATA}
    assert "neither a GGUF model nor" in refusal(run, "pull", "own/repo")
    assert not list(tmp_path.rglob("*.gguf"))


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_endpoint_alone(run, hub, env, source):
    hub.token = TOKEN
    assert "set HF_TOKEN" in refusal(run, "pull", "own/repo")
    if source == "variable":
        env["HF_TOKEN"] = TOKEN
    else:
        env["HF_HOME"].mkdir()
        (env["HF_HOME"] / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    with MockHub() as hub.mirror:
        hub.mirror.files = hub.files
        assert pull(run).read_bytes() == DATA
        assert [authorization for _, authorization, _ in hub.mirror.requests] == [None, None]


@pytest.mark.parametrize("token", [TOKEN, TOKEN + "\r\nX-Other: 1"])
def test_a_bad_token_is_never_printed(run, hub, env, token):
    hub.token, env["HF_TOKEN"] = "another", token
    done = run("pull", "own/repo", check=False)
    assert done.returncode == 1 and "token" in done.stderr and TOKEN not in done.stderr


def test_uses_a_proxy(run, hub, env):
    with MockHub() as proxy:
        proxy.files, env["http_proxy"] = hub.files, proxy.url
        assert pull(run).read_bytes() == DATA
    assert hub.requests == []


def test_https_needs_a_trusted_certificate_and_stays_encrypted(run, hub, env, tmp_path):
    pem = tmp_path / "loopback.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=mock"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    pem.write_bytes(subprocess.check_output(command))
    with MockHub(pem) as secure:
        secure.files, env["HF_ENDPOINT"] = hub.files, secure.url
        assert "SSL_CERT_FILE can name" in refusal(run, "pull", "own/repo")
        env["SSL_CERT_FILE"] = pem
        assert pull(run).read_bytes() == DATA
        secure.mirror = hub
        assert "not encrypted" in refusal(run, "pull", "own/repo:q8_0")
    assert hub.requests == []


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_goes_on(run, hub, ranges):
    hub.cuts, hub.ranges, hub.statuses = [1000], ranges, [503]
    assert pull(run).read_bytes() == DATA
    assert [at for _, at in hub.downloads()] == [None, "bytes=1000-"]


def test_gives_up_on_a_hub_that_keeps_failing(run, hub):
    hub.statuses = [200]
    assert "is not a hub's" in refusal(run, "pull", "own/repo")
    hub.statuses = [503] * 9
    assert "status 503; try again later" in refusal(run, "pull", "own/repo")


def start_stalled_pull(hub, env, tmp_path):
    hub.cuts = [1000]
    hub.hang_up.clear()
    process = subprocess.Popen([BINARY, "pull", "own/repo"], env=os.environ | env)
    deadline = time.monotonic() + 20
    while [path.stat().st_size for path in tmp_path.rglob("*.partial")] != [1000]:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    return process


@pytest.mark.parametrize("then", ["resumes", "is damaged", "is outdated"])
def test_a_killed_pull_is_no_model(run, hub, env, tmp_path, then):
    with start_stalled_pull(hub, env, tmp_path) as process:
        process.kill()
    assert "interrupted" in run("list").stdout
    env["HF_HUB_OFFLINE"] = "True"
    assert "HF_HUB_OFFLINE is set" in refusal(run, "inspect", "own/repo")
    env["HF_HUB_OFFLINE"] = "0"
    if then == "is damaged":
        next(tmp_path.rglob("*.partial")).write_bytes(bytes(1000))
    if then == "is outdated":
        hub.files["m-Q4_K_M.gguf"] = DATA[::-1]
    assert pull(run).read_bytes() == hub.files["m-Q4_K_M.gguf"]
    assert hub.downloads()[1][1] == (None if then == "is outdated" else "bytes=1000-")
    assert stored(tmp_path) == ["m-Q4_K_M.gguf"]


def test_a_second_pull_waits_for_the_first(run, hub, env, tmp_path):
    with start_stalled_pull(hub, env, tmp_path) as first:
        assert "another process" in refusal(run, "rm", "own/repo")
        command = [BINARY, "pull", "own/repo"]
        with subprocess.Popen(command, env=os.environ | env, stderr=subprocess.PIPE) as second:
            assert any(b"waiting" in line for line in second.stderr)
            hub.hang_up.set()
    assert (first.returncode, second.returncode) == (0, 0)
    assert [at for _, at in hub.downloads()] == [None, "bytes=1000-"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda data: data[::-1], "does not have the hash"), (lambda data: data * 2, "sends more")],
)
def test_wrong_bytes_leave_the_old_model(run, hub, damage, cause):
    old = pull(run)
    hub.files["m-Q4_K_M.gguf"], hub.damage = DATA[:-1], damage
    assert cause in refusal(run, "pull", "own/repo")
    assert old.read_bytes() == DATA and str(old) in run("list").stdout


def test_free_space_is_checked_first(run, hub, tmp_path):
    disk = os.statvfs(tmp_path)
    size = disk.f_bavail * disk.f_frsize + 2**34
    hub.lies = {"size": size}
    cause = "not enough space" if size <= 2**42 else "larger than the limit"
    assert cause in refusal(run, "pull", "own/repo")
    assert hub.downloads() == [] and stored(tmp_path) == []


def test_rm_deletes_only_our_own_files(run, tmp_path):
    path = pull(run)
    pull(run, "own/repo:q8_0")
    (path.parent / "notes.txt").write_text("mine")
    (tmp_path / "mine.gguf").write_text("mine")
    for name in [tmp_path / "mine.gguf", tmp_path, "..", "own/repo:f16"]:
        assert "the cache holds no" in refusal(run, "rm", name)
    run("rm", "OWN/repo:Q8_0")
    assert stored(tmp_path) == ["m-Q4_K_M.gguf", "notes.txt"]
    run("rm", "own/repo")
    assert stored(tmp_path) == ["notes.txt"] and (tmp_path / "mine.gguf").exists()
    assert run("list").stdout == ""


@pytest.fixture
def checkpoint():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate([*alphabet, "ab"])}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    config = {"model_type": "llama", "vocab_size": 257, "hidden_size": 32, "intermediate_size": 32}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": True}
    shapes = {"embed_tokens": (257, 32), "norm": 32}
    shapes |= {f"layers.0.{name}_layernorm": 32 for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (32, 32) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
    tensors = {f"model.{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": tokenizer.to_str().encode(),
        "chat_template.jinja": b"one",
        "model.safetensors": save(tensors),
    }


def template_of(run, *model):
    return run(
        "template", *model, "--request", "-", input='{"messages": [{"role": "user"}]}'
    ).stdout


def test_a_cached_checkpoint_needs_no_network(run, hub, checkpoint, tmp_path):
    hub.files = checkpoint
    assert template_of(run, "own/repo") == "one"
    hub.requests.clear()
    assert template_of(run, "own/repo") == template_of(run, "own/repo", "--type", "f16") == "one"
    run("rm", "own/repo:checkpoint")
    assert template_of(run, "own/repo") == template_of(run, "own/repo:F16") == "one"
    assert hub.requests == []
    types = {
        gguf.GGUFReader(f).fields["general.file_type"].contents() for f in tmp_path.rglob("*.gguf")
    }
    assert types == {gguf.LlamaFileType.MOSTLY_Q8_0, gguf.LlamaFileType.MOSTLY_F16}


def test_a_new_revision_fetches_only_what_changed(run, hub, checkpoint, tmp_path):
    hub.files = checkpoint
    assert template_of(run, "own/repo") == template_of(run, "own/repo:f16") == "one"
    before = stored(tmp_path)
    hub.files["chat_template.jinja"] = b"two"
    hub.requests.clear()
    pull(run)
    assert hub.downloads() == [("chat_template.jinja", None)]
    assert template_of(run, "own/repo") == template_of(run, "own/repo:f16") == "two"
    assert stored(tmp_path) == before


def test_an_unknown_architecture_is_refused_before_its_weights(run, hub, checkpoint):
    hub.files = checkpoint | {"config.json": b'{"model_type": "novel"}'}
    assert "novel" in refusal(run, "pull", "own/repo")
    assert hub.downloads() == [("config.json", None)]


def test_a_folder_is_converted_once_and_again_if_it_changes(run, checkpoint, tmp_path):
    folder = tmp_path / "my model"
    folder.mkdir()
    for name, data in checkpoint.items():
        (folder / name).write_bytes(data)
    assert "converting" in run("inspect", folder).stderr
    (folder / "request.json").write_text("{}")
    assert "converting" not in run("inspect", f"{folder}/").stderr
    times = (folder / "chat_template.jinja").stat()
    (folder / "chat_template.jinja").write_text("two")
    os.utime(folder / "chat_template.jinja", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert template_of(run, folder) == "two" and stored(tmp_path) == ["model.gguf"]
    assert f"{folder}:q8_0" in run("list").stdout
    (folder / "model.safetensors").write_bytes(b"cut")
    assert "model.safetensors" in refusal(run, "inspect", folder)
    run("rm", f"{folder}:q8_0")
    assert not list((tmp_path / "quern/models").iterdir()) and len(list(folder.iterdir())) == 5


def test_a_mistyped_path_is_not_looked_up_on_the_hub(run, hub):
    assert "no file or folder" in refusal(run, "inspect", "models/typo.gguf")
    assert hub.requests == []
