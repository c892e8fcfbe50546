"""OpenAI's Responses API."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from worldloop.endpoint.calls import Answer, Api, ApiCall, Fields, Refusal, Sent, event
from worldloop.endpoint.chat_completions import HINTS, tool_settings
from worldloop.episode import Call, Message, Observation
from worldloop.reasoning.tool_calls import Json

_KNOWN = {
    *("model", "input", "instructions", "stream", "tools", "tool_choice", "parallel_tool_calls", "text", "include"),
    *("max_output_tokens", "temperature", "top_p", "previous_response_id", "reasoning", *HINTS),
}
_DEFAULTS = {"background": False, "top_logprobs": 0, "truncation": "disabled"}


class Responses(Api):
    def read(self) -> ApiCall:
        body = self.body
        body.only(_KNOWN, _DEFAULTS)
        body.inner("text").inner("format").choice("type", "text", default="text")
        if any(wanted != "reasoning.encrypted_content" for wanted in body.get("include", list, default=[])):
            raise body.refusal("include", "asks for something that this endpoint does not give")
        self._created, self._numbers, self._items = int(time.time()), itertools.count(), self._earlier()
        if isinstance(given := body.get("input", str, list), str):
            self._items.append(Sent(Message("user", Observation(given))))
        for item in body.items("input") if isinstance(given, list) else ():
            self._add(item)
        instructions = body.get("instructions", str)
        return ApiCall(
            ([Sent(Message("system", Observation(instructions)))] if instructions else []) + self._items,
            body.get("model", str, default=""),
            body.get("stream", bool, default=False),
            **tool_settings(body, None),
            max_tokens=body.number("max_output_tokens", 1, 2**31),
            temperature=body.number("temperature", 0.0, 2.0),
            top_p=body.number("top_p", 0.0, 1.0),
        )

    def _earlier(self) -> list[Sent]:
        if (name := self.body.get("previous_response_id", str)) is None:
            return []
        if name not in self.stored:
            message = f"Previous response with id '{name:.80}' not found."
            raise Refusal(message, param="previous_response_id", code="previous_response_not_found")
        return list(self.stored[name])

    def _add(self, item: Fields) -> None:
        """A reply's text and each of its calls are items of their own here, and make one message."""
        kind = item.choice("type", "message", "function_call", "function_call_output", "reasoning", default="message")
        if kind == "message":
            role = item.choice("role", "system", "developer", "user", "assistant")
            self._items.append(Sent(Message("system" if role == "developer" else role, self._content(item, "content"))))
        elif kind == "function_call_output":
            self._items.append(Sent(Message("tool", self._content(item, "output")), (item.need("call_id", str),)))
        elif kind == "function_call":
            follows_reply = self._items and self._items[-1].message.role == "assistant"
            last = self._items.pop() if follows_reply else Sent(Message("assistant", Observation("")))
            calls = (*last.message.calls, Call(item.need("name", str), item.get("arguments", str) or "{}"))
            self._items.append(Sent(replace(last.message, calls=calls), (*last.ids, item.need("call_id", str))))

    def _content(self, item: Fields, name: str) -> Observation:
        item.need(name, str, list)
        return item.content(name, self._part)

    def _part(self, part: Fields) -> Any:
        if (kind := part.choice("type", "input_text", "output_text", "refusal", "input_image")) == "input_image":
            return self.reader.image(part, "image_url")
        return part.need("refusal" if kind == "refusal" else "text", str)

    def write(self, answers: Sequence[Answer]) -> Json:
        (answer,) = answers
        if self.body.data.get("store") is not False:
            reply = Message("assistant", Observation(answer.text), calls=tuple(answer.calls.values()))
            self.stored[f"resp_{self.identity}"] = (*self._items, Sent(reply, tuple(answer.calls)))
        output = [self._message([_text(answer.text)], "completed")] if answer.text or not answer.calls else []
        for name, call in answer.calls.items():
            function = {"call_id": name, "name": call.name, "arguments": call.arguments}
            output.append({"type": "function_call", "id": f"fc_{name}", "status": "completed", **function})
        usage = {
            "input_tokens": answer.prompt_tokens,
            "output_tokens": answer.reply_tokens,
            "total_tokens": answer.prompt_tokens + answer.reply_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        response = self._response("completed") | {"output": output, "usage": usage}
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        # The agents SDK raises an error on this status, and a reply that crashes its program is never learned from.
        return response | (cut if answer.cut and answer.knows_limit and not answer.calls else {})

    def opening(self) -> Iterator[str]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def text(self, piece: str, is_first: bool) -> Iterator[str]:
        if is_first:
            yield self._event("output_item.added", output_index=0, item=self._message([], "in_progress"))
            yield self._event("content_part.added", **self._place(), part=_text(""))
        yield self._event("output_text.delta", **self._place(), delta=piece, logprobs=[])

    def closing(self, answers: Sequence[Answer]) -> Iterator[str]:
        response, text = self.write(answers), answers[0].text
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                yield from () if text else self.text("", True)
                yield self._event("output_text.done", **self._place(), text=text, logprobs=[])
                yield self._event("content_part.done", **self._place(), part=_text(text))
            else:
                place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
                begun = item | {"arguments": "", "status": "in_progress"}
                yield self._event("output_item.added", output_index=index, item=begun)
                yield self._event("function_call_arguments.delta", **place, delta=arguments)
                yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=arguments)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> str:
        error = {"code": "server_error", "message": str(refusal)}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def _event(self, kind: str, **fields: Any) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def _place(self) -> Json:
        return {"item_id": f"msg_{self.identity}", "output_index": 0, "content_index": 0}

    def _message(self, parts: list[Json], status: str) -> Json:
        name = f"msg_{self.identity}"
        return {"type": "message", "id": name, "role": "assistant", "status": status, "content": parts}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.identity}",
            "object": "response",
            "created_at": self._created,
            "model": self.call.model,
            "status": status,
            "output": [],
            "parallel_tool_calls": self.call.parallel_calls,
            "tool_choice": self.body.data.get("tool_choice") or "auto",
            "tools": [{"type": "function", "strict": False, **tool} for tool in self.call.tools],
        }


def _text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
