"""OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from worldloop.endpoint.calls import (
    MAX_CHOICES,
    Answer,
    Api,
    ApiCall,
    Fields,
    Refusal,
    Sent,
    event,
    offered,
    stops_of,
    tool_of,
)
from worldloop.episode import Call, Message
from worldloop.reasoning.tool_calls import Json

HINTS = (
    *("user", "metadata", "store", "service_tier", "stream_options", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
"""Fields of both of OpenAI's APIs that have no bearing on the reply."""

_KNOWN = {
    *("model", "messages", "stream", "tools", "tool_choice", "parallel_tool_calls", "stop", "n", "seed"),
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "top_k", "reasoning_effort", "verbosity", *HINTS),
}
_DEFAULTS = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs", "top_logprobs"), 0),
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
}


def tool_settings(body: Fields, inside: str | None) -> dict[str, Any]:
    """For both of OpenAI's APIs. One has a function's fields `inside` an object of their own."""

    def function(fields: Fields) -> Fields:
        fields.choice("type", "function", default="function")
        return fields.inner(inside) if inside else fields

    tools = [tool_of(function(tool), "parameters") for tool in body.items("tools")]
    if isinstance(body.get("tool_choice", str, dict), dict):
        chosen = offered(body, tools, "required", function(body.inner("tool_choice")).need("name", str))
    else:
        chosen = offered(body, tools, body.choice("tool_choice", "auto", "none", "required", default="auto"), None)
    return chosen | {"parallel_calls": body.get("parallel_tool_calls", bool, default=True)}


class ChatCompletions(Api):
    def read(self) -> ApiCall:
        body = self.body
        body.only(_KNOWN, _DEFAULTS)
        self._created, self._counts = int(time.time()), body.inner("stream_options").get("include_usage", bool)
        return ApiCall(
            [self._message(message) for message in body.items("messages")],
            body.get("model", str, default=""),
            body.get("stream", bool, default=False),
            **tool_settings(body, "function"),
            max_tokens=body.number("max_completion_tokens", 1, 2**31) or body.number("max_tokens", 1, 2**31),
            stop=stops_of(body, "stop"),
            choices=body.number("n", 1, MAX_CHOICES) or 1,
            temperature=body.number("temperature", 0.0, 2.0),
            top_p=body.number("top_p", 0.0, 1.0),
            top_k=body.number("top_k", -1, 2**31),
            seed=body.get("seed", int),
        )

    def _message(self, fields: Fields) -> Sent:
        role = fields.choice("role", "system", "developer", "user", "assistant", "tool")
        said = fields.content("content", self._part)
        if role == "tool":
            return Sent(Message(role, said), (fields.need("tool_call_id", str),))
        given = fields.items("tool_calls") if role == "assistant" else []
        functions = [call.inner("function") for call in given]
        calls = tuple(Call(one.need("name", str), one.get("arguments", str) or "{}") for one in functions)
        ids = tuple(call.get("id", str, default="") for call in given)
        return Sent(Message("system" if role == "developer" else role, said, calls=calls), ids)

    def _part(self, part: Fields) -> Any:
        if (kind := part.choice("type", "text", "refusal", "image_url")) != "image_url":
            return part.need(kind, str)
        is_bare = isinstance(part.get(kind, str, dict), str)
        return self.reader.image(part, kind) if is_bare else self.reader.image(part.inner(kind), "url")

    def write(self, answers: Sequence[Answer]) -> Json:
        choices = [
            {"index": index, "message": _message(answer), "finish_reason": _reason(answer), "logprobs": None}
            for index, answer in enumerate(answers)
        ]
        return self._head("chat.completion") | {"choices": choices, "usage": _usage(answers)}

    def opening(self) -> Iterator[str]:
        for index in range(self.call.choices):
            yield self._chunk(index, {"role": "assistant", "content": ""})

    def text(self, piece: str, is_first: bool) -> Iterator[str]:
        yield self._chunk(0, {"content": piece})

    def closing(self, answers: Sequence[Answer]) -> Iterator[str]:
        for index, answer in enumerate(answers):
            if answer.thought:
                yield self._chunk(index, {"reasoning_content": answer.thought})
            if index and answer.text:
                yield self._chunk(index, {"content": answer.text})
            for number, call in enumerate(_calls(answer)):
                yield self._chunk(index, {"tool_calls": [{"index": number, **call}]})
            yield self._chunk(index, {}, _reason(answer))
        if self._counts:
            yield event(self._head("chat.completion.chunk") | {"choices": [], "usage": _usage(answers)})
        yield "data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> str:
        return event(self.error(refusal))

    def _chunk(self, index: int, delta: Json, reason: str | None = None) -> str:
        choice = {"index": index, "delta": delta, "finish_reason": reason}
        return event(self._head("chat.completion.chunk") | {"choices": [choice]})

    def _head(self, kind: str) -> Json:
        return {"id": f"chatcmpl-{self.identity}", "object": kind, "created": self._created, "model": self.call.model}


def _message(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text or (None if answer.calls else "")}
    message |= {"tool_calls": _calls(answer)} if answer.calls else {}
    return message | ({"reasoning_content": answer.thought} if answer.thought else {})


def _calls(answer: Answer) -> list[Json]:
    return [
        {"id": name, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for name, call in answer.calls.items()
    ]


def _reason(answer: Answer) -> str:
    return "tool_calls" if answer.calls else "length" if answer.cut else "stop"


def _usage(answers: Sequence[Answer]) -> Json:
    prompt, replies = answers[0].prompt_tokens, sum(answer.reply_tokens for answer in answers)
    return {"prompt_tokens": prompt, "completion_tokens": replies, "total_tokens": prompt + replies}
