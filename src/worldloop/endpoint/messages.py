"""Anthropic's Messages API."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from worldloop.endpoint.calls import Answer, Api, ApiCall, Fields, Refusal, Sent, event, offered, stops_of, tool_of
from worldloop.episode import Call, Message, Observation
from worldloop.reasoning.tool_calls import Json, to_json

_KNOWN = {
    *("model", "messages", "system", "stream", "tools", "tool_choice", "max_tokens", "stop_sequences", "temperature"),
    *("top_p", "top_k", "metadata", "service_tier", "thinking", "cache_control", "output_config"),
}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Messages(Api):
    def read(self) -> ApiCall:
        body, choice = self.body, self.body.inner("tool_choice")
        body.only(_KNOWN, {})
        body.inner("output_config").only({"effort"}, {})
        for tool in body.items("tools"):
            tool.choice("type", "custom", default="custom")
        kind = choice.choice("type", "auto", "any", "tool", "none", default="auto")
        tools, name = [tool_of(tool, "input_schema") for tool in body.items("tools")], choice.get("name", str)
        system = [Sent(Message("system", body.content("system", self._part)))] if body.get("system", str, list) else []
        return ApiCall(
            system + [sent for message in body.items("messages") for sent in self._messages(message)],
            body.get("model", str, default=""),
            body.get("stream", bool, default=False),
            **offered(body, tools, kind if kind in ("auto", "none") else "required", name if kind == "tool" else None),
            parallel_calls=not choice.get("disable_parallel_tool_use", bool),
            max_tokens=body.number("max_tokens", 1, 2**31),
            stop=stops_of(body, "stop_sequences"),
            temperature=body.number("temperature", 0.0, 1.0),
            top_p=body.number("top_p", 0.0, 1.0),
            top_k=body.number("top_k", 0, 2**31),
        )

    def _messages(self, fields: Fields) -> Iterator[Sent]:
        """Each result of a tool is a message of its own, and comes before whatever else the user says."""
        role = fields.choice("role", "user", "assistant", "system")
        if isinstance(content := fields.need("content", str, list), str):
            yield Sent(Message(role, Observation(content)))
            return
        own = ("tool_use", "thinking", "redacted_thinking") if role == "assistant" else ("tool_result",)
        blocks = [(block.choice("type", "text", "image", *own), block) for block in fields.items("content")]
        results = [block for kind, block in blocks if kind == "tool_result"]
        for result in results:
            yield Sent(Message("tool", result.content("content", self._part)), (result.need("tool_use_id", str),))
        uses = [block for kind, block in blocks if kind == "tool_use"]
        calls = tuple(Call(use.need("name", str), to_json(use.need("input", dict))) for use in uses)
        if (parts := [self._part(block) for kind, block in blocks if kind not in own]) or not results:
            yield Sent(Message(role, Observation(*parts), calls=calls), tuple(use.need("id", str) for use in uses))

    def _part(self, block: Fields) -> Any:
        if block.choice("type", "text", "image") == "text":
            return block.need("text", str)
        block.inner("source").choice("type", "base64")
        return self.reader.image(block.inner("source"), "data", bare=True)

    def write(self, answers: Sequence[Answer]) -> Json:
        (answer,) = answers
        content: list[Json] = [{"type": "text", "text": answer.text}] if answer.text or not answer.calls else []
        for name, call in answer.calls.items():
            content.append({"type": "tool_use", "id": name, "name": call.name, "input": json.loads(call.arguments)})
        return self._message(content) | _ending(answer) | {"usage": _usage(answer)}

    def opening(self) -> Iterator[str]:
        start = {"stop_reason": None, "stop_sequence": None, "usage": _usage(Answer(""))}
        yield event({"type": "message_start", "message": self._message([]) | start})

    def text(self, piece: str, is_first: bool) -> Iterator[str]:
        if is_first:
            yield event({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}})
        yield event({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": piece}})

    def closing(self, answers: Sequence[Answer]) -> Iterator[str]:
        for index, block in enumerate(self.write(answers)["content"]):
            if block["type"] == "tool_use":
                yield event({"type": "content_block_start", "index": index, "content_block": block | {"input": {}}})
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                yield event({"type": "content_block_delta", "index": index, "delta": delta})
            elif not block["text"]:
                yield from self.text("", True)
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": _ending(answers[0]), "usage": _usage(answers[0])})
        yield event({"type": "message_stop"})

    def failure(self, refusal: Refusal) -> str:
        return event(self.error(refusal))

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "api_error" if refusal.status >= 500 else _ERROR_TYPES[400])
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}

    def _message(self, content: list[Json]) -> Json:
        name = f"msg_{self.identity}"
        return {"id": name, "type": "message", "role": "assistant", "model": self.call.model, "content": content}


def _ending(answer: Answer) -> Json:
    if answer.calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    reason = "stop_sequence" if answer.stop else "max_tokens" if answer.cut else "end_turn"
    return {"stop_reason": reason, "stop_sequence": answer.stop}


def _usage(answer: Answer) -> Json:
    return {"input_tokens": answer.prompt_tokens, "output_tokens": answer.reply_tokens}
