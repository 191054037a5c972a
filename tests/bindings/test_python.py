import gc
import json
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import quern

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def smol(model):
    with quern.Model(model, context=512) as loaded:
        yield loaded


@pytest.fixture
def endless(tiny):
    with quern.Model(tiny, threads=1) as loaded:
        yield loaded


def test_every_option_means_what_the_command_lines_does(run, command, model, smol):
    options = {"temperature": 1.3, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 2**63 + 5}
    options |= {"repeat_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.7}
    options |= {"repeat_last_n": 9}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    printed = run(command, "run", model, "--raw", "-p", "Once upon", "-n", "40", *flags).stdout
    assert smol.generate("Once upon", max_tokens=40, **options) + "\n" == printed


def test_tokens_templates_and_logits_are_the_command_lines(run, command, model, smol, tmp_path):
    text = "naïve\0 日本語 <|im_end|>"
    (tmp_path / "text").write_text(text)
    tokens = json.loads(run(command, "tokenize", model, "-f", tmp_path / "text").stdout)
    assert smol.tokenize(text) == tokens != smol.tokenize(text, parse_special=False)
    assert smol.detokenize(np.array(tokens)) == text

    (tmp_path / "request").write_text(json.dumps({"messages": HELLO}))
    prompt = run(command, "template", model, "--request", tmp_path / "request").stdout
    assert smol.template(HELLO) == smol.template("Hello") == prompt

    run(command, "logits", model, "--tokens", json.dumps(tokens), "-o", tmp_path / "logits.npy")
    logits = np.load(tmp_path / "logits.npy")
    assert np.array_equal(smol.logits(tokens), logits)
    assert np.array_equal(smol.logits(text, first=-1), logits[-1:])


def test_a_message_never_becomes_a_control_token(smol):
    as_control = len(smol.tokenize(smol.template("<|im_end|>")))
    assert (
        smol.answer([{"role": "user", "content": "<|im_end|>"}], max_tokens=1).prompt_tokens
        > as_control
    )


def test_the_seed_that_an_answer_reports_repeats_it(endless):
    answer, other = (endless.answer("a", max_tokens=40, temperature=5) for _ in range(2))
    again = endless.answer("a", max_tokens=40, temperature=5, seed=answer.seed)
    assert again.tokens == answer.tokens != other.tokens


def test_an_answer_tells_how_it_came_about(smol):
    cut = smol.answer("One, two, three,", temperature=0, max_tokens=3)
    assert (cut.content, cut.finish) == (" four, five", "max_tokens")
    assert smol.detokenize(cut.tokens) == cut.content
    stopped = smol.answer("One, two, three,", temperature=0, stop=" six")
    assert (stopped.content, stopped.finish) == (" four, five,", "stop")
    ended = smol.answer(HELLO, temperature=0)
    assert (smol.detokenize(ended.tokens), ended.finish) == (ended.content + "<|im_end|>", "end")
    assert smol.answer(HELLO, max_tokens=1).cached_tokens > 0


def test_schemas_grammars_and_tools(smol):
    schema = {"properties": {"sure": {"type": "boolean"}}, "required": ["sure"], "type": "object"}
    schema["additionalProperties"] = False
    assert json.loads(smol.chat("Is ice cold?", json_schema=schema, seed=1)).keys() == {"sure"}
    assert smol.generate("Is ice cold?", grammar='root ::= "ja" | "nein"') in ("ja", "nein")
    tools = [{"type": "function", "function": {"name": "confirm", "parameters": schema}}]
    request = {"messages": HELLO, "tools": tools, "tool_choice": {"function": {"name": "confirm"}}}
    [call] = smol.answer(request, seed=1).tool_calls
    assert (call.name, call.arguments.keys()) == ("confirm", {"sure"})


def test_company_changes_no_answer(endless):
    prompts, options = [f"prompt {i}" for i in range(80)], {"max_tokens": 20, "seed": 3}
    alone = [endless.generate(prompt, **options) for prompt in prompts]
    assert len(set(alone)) > 10
    assert [answer.content for answer in endless.answers(prompts, **options)] == alone
    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(lambda text: "".join(endless.stream(text, **options)), prompts)] == alone


def test_another_thread_runs_and_may_cancel_or_close(endless):
    stream = endless.stream("a")
    threading.Timer(0.05, stream.cancel).start()
    assert stream.wait().finish == "cancelled"
    threading.Timer(0.05, endless.close).start()
    with pytest.raises(ValueError, match="closed"):
        endless.generate("a")
    with pytest.raises(ValueError, match="closed"):
        endless.tokenize("a")


def test_the_gil_is_free_during_a_long_call(smol):
    worker = threading.Thread(target=smol.tokenize, args=["ab" * 1_000_000])
    ticks = [time.monotonic()]
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks.append(time.monotonic())
    assert max(np.diff(ticks)) < (ticks[-1] - ticks[0]) / 2


@pytest.mark.parametrize(
    "job",
    [lambda m: m.generate("a"), lambda m: m.answers(["a", "b"]), lambda m: m.logits("a" * 60000)],
)
def test_ctrl_c_interrupts_and_ends_the_work(endless, job):
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt) as kept_with_its_traceback:
        job(endless)
    assert time.monotonic() - start < 2
    assert endless.answer("b", max_tokens=3).finish == "max_tokens"
    start = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - start < 0.05, kept_with_its_traceback


def test_ctrl_c_interrupts_a_download(monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent_hub.getsockname()[1]}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            quern.Model("owner/model")
        assert time.monotonic() - start < 5


def test_results_outlive_the_models_name(tiny):
    stream, logits = quern.Model(tiny).stream("a", max_tokens=50), quern.Model(tiny).logits("ab")
    gc.collect()
    assert len(stream.wait().tokens) == 50
    assert np.array_equal(logits, quern.Model(tiny).logits("ab"))


def test_python_exits_while_daemon_threads_generate(run, tiny):
    script = """if True:
        import quern, sys, threading, time
        model = quern.Model(sys.argv[1])
        for _ in range(4):
            threading.Thread(target=lambda: [*model.stream("a")], daemon=True).start()
        time.sleep(0.1)"""
    assert run(sys.executable, "-c", script, tiny).stderr == ""


def test_the_child_of_a_fork_is_refused_and_does_not_hang(run, tiny):
    script = """if True:
        import quern, os, sys
        model = quern.Model(sys.argv[1])
        if os.fork() == 0:
            print(len(quern.Model(sys.argv[1]).answer("a", max_tokens=3).tokens))
            model.generate("a")
        os.wait()"""
    done = run(sys.executable, "-c", script, tiny)
    assert done.stdout == "3\n"
    assert "ValueError: the model belongs to the parent process" in done.stderr


def test_a_budget_is_honoured(tiny):
    quern.Model(tiny, memory=8 << 30, gpu_memory=8 << 30).close()
    with pytest.raises(quern.Error, match="--memory leaves"):
        quern.Model(tiny, device="cpu", memory=1000)


def test_notes_are_logged(tiny, caplog):
    quern.Model(tiny, context=8).generate("a")
    assert caplog.messages == ["an answer was cut off at the end of the context, 8 tokens"]


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda m: m.generate([257]), ValueError, "token 257"),
        (lambda m: m.generate([2**40]), ValueError, "outside the vocabulary"),
        (lambda m: m.generate([]), ValueError, "empty"),
        (lambda m: m.generate([1.0]), TypeError, "float"),
        (lambda m: m.generate(None), TypeError, "NoneType"),
        (lambda m: m.generate(HELLO), TypeError, "dict"),
        (lambda m: m.generate("\ud800"), ValueError, "surrogates"),
        (lambda m: m.generate("a" * 70000), ValueError, "holds 65536"),
        (lambda m: m.stream(b"a"), TypeError, "bytes"),
        (lambda m: m.stream("a", temp=1), TypeError, "no option 'temp'"),
        (lambda m: m.stream("a", temperature="1"), TypeError, "temperature"),
        (lambda m: m.stream("a", temperature=float("nan")), ValueError, "temperature"),
        (lambda m: m.stream("a", max_tokens=2**32 + 1), ValueError, "out of range"),
        (lambda m: m.stream("a", max_tokens=-1), ValueError, "0 or more"),
        (lambda m: m.stream("a", seed=-1), ValueError, "out of range"),
        (lambda m: m.stream("a", stop=[""]), ValueError, "empty"),
        (lambda m: m.stream("a", stop="a\0b"), ValueError, "null"),
        (lambda m: m.stream("a", grammar="root ::= ("), ValueError, "grammar"),
        (lambda m: m.answers("a"), TypeError, "list of prompts"),
        (lambda m: m.chat("a"), ValueError, "template"),
        (lambda m: m.chat({"messages": HELLO, "tools": [{}]}), ValueError, "use answer"),
        (lambda m: m.detokenize([-1]), ValueError, "token -1"),
        (lambda m: m.logits([1], first=1), ValueError, "position 1"),
        (lambda m: quern.Model(b"./\xff.gguf"), quern.Error, "gguf"),
        (lambda m: quern.Model("a\0.gguf"), ValueError, "null"),
        (lambda m: quern.Model("a.gguf", threads=-1), ValueError, "threads"),
        (lambda m: quern.Model("a.gguf", cache_type_k="q4_0"), ValueError, "f16 or q8_0"),
        (lambda m: quern.Model("a.gguf", device="abacus"), quern.Error, "abacus"),
    ],
)
def test_bad_input(endless, mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(endless)


def test_200_rounds_of_load_and_close_leave_memory_flat(run, tiny):
    # In a process of its own, since Linux may fill another model's huge pages at any time.
    script = """if True:
        import os, pathlib, quern, sys
        for rounds in (20, 200):
            for _ in range(rounds):
                with quern.Model(sys.argv[1], context=256) as loaded:
                    loaded.generate("a", max_tokens=2)
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
            print(pages * os.sysconf("SC_PAGESIZE"), len(os.listdir("/proc/self/task")))"""
    printed = run(sys.executable, "-c", script, tiny).stdout
    before, threads_before, now, threads_now = map(int, printed.split())
    print(f"{before} bytes resident before, {now} after")
    assert now - before < 2**20 and threads_now <= threads_before
