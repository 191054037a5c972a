"""Chat Completions and Completions, through the `openai` package."""

import json
import subprocess

import numpy as np
import pytest
from protocols import CHAT, WEATHER, question, refusal, user

import models

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package's word on Completions
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]


@pytest.fixture(params=["whole", "streamed"])
def chat(request):
    """Gives a completion, which the client puts together from chunks if it is streamed."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    def ask(server, messages, **options):
        create = server.openai().chat.completions.create
        options |= {
            "model": "any",
            "messages": user(messages) if type(messages) is str else messages,
        }
        if request.param == "whole":
            return create(**options)
        state = ChatCompletionStreamState()
        for chunk in create(stream=True, stream_options={"include_usage": True}, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@pytest.mark.parametrize(
    ("script", "options", "content", "finish"),
    [
        ("@hello", {}, "Hello, world!", "stop"),
        ("@hello", {"max_completion_tokens": 2}, "Hello,", "length"),
        ("@hello", {"max_tokens": 10**9}, "Hello, world!", "stop"),
        ("@euro", {}, "5€.", "stop"),
        ("@euro", {"max_tokens": 3}, "5\ufffd", "length"),
        ("@lone", {}, "x\ufffdy", "stop"),
        ("@stop", {"stop": "END"}, "a", "stop"),
        ("@stop", {"stop": ["END"], "max_tokens": 2}, "aEN", "length"),
        ("@think", {"stop": ["Q:"]}, "42", "stop"),
    ],
)
def test_content_and_finish(chat, scripted, script, options, content, finish):
    (choice,) = chat(scripted, script, **options).choices
    assert (choice.message.content, choice.finish_reason) == (content, finish)


def test_reasoning_is_apart_and_counted(chat, scripted):
    completion = chat(scripted, "@think")
    assert completion.choices[0].message.reasoning_content == "Q: hm"
    usage = completion.usage
    assert usage.completion_tokens == 6 and usage.total_tokens == usage.prompt_tokens + 6
    assert usage.completion_tokens_details.reasoning_tokens == 4


def test_the_answer_is_that_of_quern_run(chat, server, binary, random_model):
    command = [binary, "run", random_model, "-p", "hello", "-n", "40", "--seed", "7", "-t", "1"]
    expected = subprocess.run([*command, "--device", "cpu"], capture_output=True, check=True).stdout
    answer = chat(server, "hello", max_tokens=40, seed=7).choices[0].message.content
    assert f"{answer}\n" == expected.decode()


def test_seeds_and_choices(chat, server):
    def answers(**options):
        # Two random answers that ended at once would be equal.
        options |= {"max_tokens": 12, "extra_body": {"ignore_eos": True}}
        choices = chat(server, "hello", **options).choices
        return [choice.message.content for choice in choices]

    three = answers(seed=2**64 - 2, n=3)
    assert len(set(three)) == 3 and three == answers(seed=2**64 - 2, n=3)
    assert three[:1] == answers(seed=2**64 - 2) != answers(seed=1)
    assert answers() != answers()
    assert len(set(answers(n=3, temperature=0))) == 1


def test_biases_and_penalties(chat, server):
    (q,) = server.post("/tokenize", {"content": "q"}).json()["tokens"]

    def answer(bias, **options):
        options |= {"temperature": 0, "max_tokens": 6, "logit_bias": {str(q): bias}}
        return chat(server, "hello", **options).choices[0].message.content

    assert answer(100) == "qqqqqq"
    assert answer(100, presence_penalty=1000).count("qq") == 0
    assert answer(100, frequency_penalty=40).startswith("qqq")
    assert answer(100, frequency_penalty=40) != "qqqqqq"


def test_logprobs_of_a_chat(chat, server):
    options = {"max_tokens": 9, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    (choice,) = chat(server, "hello", **options).choices
    scores = choice.logprobs.content
    assert (
        b"".join(bytes(s.bytes) for s in scores).decode(errors="replace") == choice.message.content
    )
    assert [len(score.top_logprobs) for score in scores] == [3] * 9
    assert all(score.logprob == score.top_logprobs[0].logprob < 0 for score in scores)


def test_echoed_logprobs_are_those_of_the_logits(server, binary, random_model, tmp_path):
    tokens = list(range(300, 900, 2))
    command = [binary, "logits", random_model, "--tokens", ",".join(map(str, tokens)), "-t", "1"]
    subprocess.run([*command, "--device", "cpu", "-o", tmp_path / "l.npy"], check=True)
    logits = np.load(tmp_path / "l.npy").astype(float)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    for _ in ("fresh", "cached"):
        body = {"prompt": tokens, "echo": True, "logprobs": 2, "max_tokens": 0}
        (choice,) = server.post("/v1/completions", body).json()["choices"]
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert first is None and choice["text"] == "".join(choice["logprobs"]["tokens"])
        np.testing.assert_allclose(rest, expected[range(299), tokens[1:]], atol=1e-4)
        assert choice["logprobs"]["text_offset"][-1] == len(
            "".join(choice["logprobs"]["tokens"][:-1])
        )


def test_completions_of_several_prompts(scripted):
    create = scripted.openai().completions.create
    whole = create(model="any", prompt=["say @hello", "say @think"], n=2)
    assert [c.text for c in whole.choices] == 2 * ["Hello, world!"] + 2 * ["<think>Q: hm</think>42"]
    assert whole.usage.completion_tokens == 2 * 5 + 2 * 6
    # The package's type for chunks wrongly demands a finish reason in each.
    events = list(scripted.stream("/v1/completions", {"prompt": "say @hello", "echo": True}))
    assert "".join(event["choices"][0]["text"] for event in events) == "say @helloHello, world!"
    assert events[-1]["choices"][0]["finish_reason"] == "stop"


def test_the_prompt_is_that_of_quern_template(chat, scripted, binary, scripted_model):
    call = {"id": "1", "type": "function"}
    call["function"] = {"name": "weather", "arguments": '{"z": 1, "city": "Köln"}'}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        *user("Weather?"),
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "@done"},
    ]
    body = json.dumps({"messages": messages, "tools": TOOLS}).encode()
    command = [binary, "template", scripted_model, "--request", "-"]
    prompt = subprocess.run(command, input=body, capture_output=True, check=True).stdout.decode()
    tokens = scripted.post("/tokenize", {"content": prompt, "add_special": True}).json()["tokens"]
    completion = chat(scripted, messages, tools=TOOLS)
    assert completion.usage.prompt_tokens == len(tokens)
    assert completion.choices[0].message.content == "It is done."


def test_a_control_token_in_a_message_stays_text(chat, scripted):
    plain, spelled = (chat(scripted, f"@hello {text}") for text in ("<|im_xyz|>", "<|im_end|>"))
    assert spelled.usage.prompt_tokens == plain.usage.prompt_tokens


def test_a_late_system_message_joins_the_turn_before_it(chat, scripted):
    late = chat(scripted, [*user("Hi"), {"role": "system", "content": "@hello"}])
    assert late.choices[0].message.content == "Hello, world!"
    assert late.usage.prompt_tokens == chat(scripted, "Hi\n\n@hello").usage.prompt_tokens


def test_what_a_template_raises_is_a_400(serve, scripted_model, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text("{{ raise_exception('no ' + messages[0].content) }}")
    server = serve(scripted_model, "--chat-template-file", template)
    assert "no secrets" in refusal(server.post(CHAT, {"messages": user("secrets")}), 400)
    server.wait_for_log(" 400 ")
    assert "secrets" not in server.log()


@pytest.mark.parametrize(
    ("script", "options", "cities", "finish"),
    [
        ("@call", {}, ["Paris"], "tool_calls"),
        ("@two", {}, ["Paris", "Oslo"], "tool_calls"),
        ("@two", {"parallel_tool_calls": False}, ["Paris"], "tool_calls"),
        (
            "@two",
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
            ["Paris"],
            "tool_calls",
        ),
        ("@unclosed", {}, ["Paris"], "tool_calls"),
        ("@mention", {}, [], "stop"),
        ("@hello", {}, [], "stop"),
    ],
)
def test_calls(chat, scripted, script, options, cities, finish):
    (choice,) = chat(scripted, script, tools=TOOLS, **options).choices
    assert calls_of(choice) == [("weather", {"city": city}) for city in cities]
    assert len({call.id for call in choice.message.tool_calls or []}) == len(cities)
    assert choice.finish_reason == finish


def test_tool_choice_binds_a_model_that_babbles(chat, server):
    parameters = WEATHER | {"properties": {"city": {"enum": ["Oslo"]}}}
    tools = [{"type": "function", "function": {"name": n, "parameters": parameters}} for n in "ab"]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "b"}}]}
    options = {"tools": tools, "parallel_tool_calls": False, "seed": 1, "max_tokens": 300}
    options["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    for choice in chat(server, "hello", n=4, reasoning_effort="none", **options).choices:
        assert calls_of(choice) == [("b", {"city": "Oslo"})]


def test_tool_choice_none(chat, scripted):
    (choice,) = chat(scripted, "@call", tools=TOOLS, tool_choice="none", max_tokens=20).choices
    assert not choice.message.tool_calls and choice.finish_reason != "tool_calls"


def test_arguments_stream_as_they_come(scripted):
    events = scripted.stream(CHAT, {"messages": user("@call"), "tools": TOOLS})
    calls = [call for e in events for call in e["choices"][0]["delta"].get("tool_calls", [])]
    assert sum(bool(call["function"]["arguments"]) for call in calls) >= 3
    assert [("id" in call, "name" in call["function"]) for call in calls[:2]] == [(1, 1), (0, 0)]


def test_a_call_that_is_cut_off_is_no_call(scripted):
    body = {"messages": user("@call"), "tools": TOOLS, "max_tokens": 5}
    (choice,) = scripted.post(CHAT, body).json()["choices"]
    assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]
    assert list(scripted.stream(CHAT, body))[-1]["choices"][0]["finish_reason"] == "length"


@pytest.fixture(scope="module")
def xml(launch, scripted_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("xml") / "t.jinja"
    template.write_text(models.XML_TEMPLATE)
    with launch(scripted_model, "--chat-template-file", template) as server:
        yield server


def test_the_schema_gives_xml_arguments_their_types(chat, xml):
    properties = dict.fromkeys(["text", "code", "flag"], {"type": "string"})
    parameters = {"type": "object", "properties": properties | {"count": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "write", "parameters": parameters}}]
    (choice,) = chat(xml, "@xml", tools=tools).choices
    assert calls_of(choice) == [
        ("write", {"text": "  x\n", "code": "007", "flag": "true", "count": 7})
    ]


def test_a_call_that_was_cut_off_may_come_back(chat, xml):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"ci'}}
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, *user("@hello")]
    assert chat(xml, messages).choices[0].message.content == "Hello, world!"


def test_a_template_that_knows_no_tools_is_taught_them(chat, serve, scripted_model, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text(
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n"
    )
    server = serve(scripted_model, "--chat-template-file", template)
    (first,) = chat(server, "@two", tools=TOOLS).choices
    assert calls_of(first) == [("weather", {"city": "Paris"}), ("weather", {"city": "Oslo"})]

    def second_turn(result):
        calls = [call.model_dump() for call in first.message.tool_calls]
        results = [{"role": "tool", "tool_call_id": c["id"], "content": result} for c in calls]
        messages = [*user("@two"), {"role": "assistant", "tool_calls": calls}, *results]
        return chat(server, messages, tools=TOOLS)

    plain, spelled = second_turn("@done <|im_xyz|>"), second_turn("@done <|im_end|>")
    assert plain.choices[0].message.content == "It is done."
    assert plain.usage.prompt_tokens == spelled.usage.prompt_tokens
    server.wait_for_log("the prompt explains one")
    assert "leaves" not in server.log()


def schema_format(schema, strict=True):
    details = {"name": "answer", "schema": schema, "strict": strict}
    return {"type": "json_schema", "json_schema": details}


@pytest.mark.parametrize(("effort", "reasoning"), [("high", "Q: hm"), ("none", None)])
def test_a_schema_with_thinking_on_and_off(chat, scripted, effort, reasoning):
    options = {"response_format": schema_format({"enum": [42, 43]}), "reasoning_effort": effort}
    (choice,) = chat(scripted, "@think", **options).choices
    assert json.loads(choice.message.content) == 42
    assert getattr(choice.message, "reasoning_content", None) == reasoning


@pytest.mark.parametrize(
    ("schema", "start"), [({"type": "object"}, "{"), ({"type": "string", "maxLength": 10000}, '"')]
)
def test_schemas_that_others_choke_on(chat, server, schema, start):
    options = {"response_format": schema_format(schema), "reasoning_effort": "none", "seed": 1}
    (choice,) = chat(server, "hello", max_tokens=20, **options).choices
    assert choice.message.content.lstrip().startswith(start)


def test_a_keyword_that_cannot_be_enforced(server):
    schema = {"type": "array", "uniqueItems": True}
    body = {"messages": user("hello"), "max_tokens": 1}
    strict, lax = (body | {"response_format": schema_format(schema, s)} for s in (True, False))
    assert "uniqueItems" in refusal(server.post(CHAT, strict), 400)
    assert server.post(CHAT, lax).status == 200
    server.wait_for_log("200 .*uniqueItems")


def test_a_grammar(server):
    grammar = {"grammar": 'root ::= "yes" | "no"'}
    completion = server.openai().completions.create(
        model="any", prompt="a", n=8, extra_body=grammar
    )
    assert {choice.text for choice in completion.choices} <= {"yes", "no"}


def test_a_request_shaped_as_opencodes(chat, scripted):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        {"role": "system", "content": "You are an agent."},
        {"role": "system", "content": "The folder is empty."},
        *user([{"type": "text", "text": "@call"}, image]),
    ]
    options = {"tools": TOOLS, "tool_choice": "auto", "max_tokens": 32000}
    (choice,) = chat(scripted, messages, extra_body={"mirostat": 2}, **options).choices
    assert (choice.message.content.strip(), choice.finish_reason) == ("Looking.", "tool_calls")
    scripted.wait_for_log('an image was left out; "mirostat" has no effect')


def test_models_and_the_tokenizer(server):
    assert [model.id for model in server.openai().models.list()] == ["random.gguf"]
    assert [model.id for model in server.anthropic().models.list()] == ["random.gguf"]
    assert server.openai().models.retrieve("any/name").max_model_len == 8192
    text = "<|im_start|>é is it"
    tokens = server.post("/tokenize", {"content": text}).json()["tokens"]
    assert tokens[0] == 3
    assert server.post("/detokenize", {"tokens": tokens}).json() == {"content": text}
    pieces = server.post("/tokenize", {"content": "é", "with_pieces": True}).json()["tokens"]
    assert pieces == [{"id": 4 + byte, "piece": [byte]} for byte in "é".encode()]


@pytest.mark.parametrize(
    ("option", "value"), [("--json-schema", '{"enum": [42, 43]}'), ("--grammar", 'root ::= "42"')]
)
def test_quern_run_takes_the_same_formats(binary, scripted_model, option, value):
    def run(prompt, *more):
        command = [binary, "run", scripted_model, "-p", prompt, option, value, "-n", "20", *more]
        options = ["--device", "cpu", "-t", "1", "--temp", "0"]
        return subprocess.run(command + options, capture_output=True, check=True, text=True)

    assert json.loads(run("say @hello", "--raw").stdout) in (42, 43)
    thought = run("@think")
    assert thought.stdout == "42\n" and "Q: hm" in thought.stderr


def test_the_tokens_that_pad_a_vocabulary_spell_nothing(serve, tmp_path):
    server = serve(models.write_random_model(tmp_path / "padded.gguf", padding=100))
    tools = [{"type": "function", "function": {"name": "f"}}]
    for more in ({}, {"tools": tools}, {"logprobs": True, "top_logprobs": 2}):
        body = question(CHAT, "Hi", 4, logit_bias={"1000": 100}, **more)
        answer = server.post(CHAT, body).json()
        assert answer["choices"][0]["message"]["content"] == ""
        assert answer["usage"]["completion_tokens"] == 4
    body = question(CHAT, "Hi", grammar='root ::= "ab"', reasoning_effort="none")
    answer = server.post(CHAT, body | {"logit_bias": {"1000": 100}}).json()
    assert answer["choices"][0]["message"]["content"] == "ab"
