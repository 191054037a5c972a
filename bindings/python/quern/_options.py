"""The arguments that a model takes, and how they reach the C interface."""

import json
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias, TypedDict

Message: TypeAlias = Mapping[str, Any]
"""As in a chat-completions request: {"role": "user", "content": "Hello"}."""

Request: TypeAlias = Mapping[str, Any]
"""{"messages": [...]}, perhaps with "tools", "tool_choice" or "chat_template_kwargs"."""

Prompt: TypeAlias = str | Iterable[SupportsIndex] | Iterable[Message] | Request
"""Text or tokens to continue, or a conversation to answer."""


class LoadOptions(TypedDict, total=False):
    """None, like a missing option, is the default."""

    device: str | None
    threads: int | None
    context: int | None
    sequences: int | None
    cache_tokens: int | None
    memory: int | None
    gpu_memory: int | None
    cache_type_k: str | None
    cache_type_v: str | None
    type: str | None
    chat_template: str | None


class Options(TypedDict, total=False):
    """What is missing or None is the model's own sampling, a random seed and no limit."""

    max_tokens: int | None
    temperature: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | str | None
    grammar: str | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None


def assign(target: object, options: Mapping[str, object], known: Iterable[str]) -> None:
    """Sets the fields of the native `target`."""
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"there is no option {name!r}; there are {', '.join(known)}")
        if value is None:
            continue
        if name == "stop" and isinstance(value, str):
            value = [value]
        if name == "json_schema" and not isinstance(value, str):
            value = to_json(value).decode()
        try:
            setattr(target, name, value)
        except TypeError:
            if isinstance(value, numbers.Integral) and isinstance(getattr(target, name), int):
                raise ValueError(f"{name} is {value}, which is out of range") from None
            raise TypeError(f"{name} cannot be {value!r:.200}") from None


def to_json(value: object) -> bytes:
    def plain(other: object) -> object:
        if isinstance(other, Mapping):
            return dict(other)
        raise TypeError(f"a {type(other).__name__} cannot be written as JSON")

    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=plain).encode()


def to_request(conversation: str | Iterable[Message] | Request) -> Request:
    if isinstance(conversation, str):
        return {"messages": [{"role": "user", "content": conversation}]}
    return conversation if isinstance(conversation, Mapping) else {"messages": list(conversation)}


def to_ids(tokens: Iterable[Any]) -> list[int]:
    if isinstance(tokens, (bytes, bytearray)):
        raise TypeError("bytes are neither text nor tokens; decode them first")
    ids = [operator.index(token) for token in tokens]
    for token in ids:
        if not 0 <= token < 2**31:
            raise ValueError(f"token {token} is outside the vocabulary")
    return ids
