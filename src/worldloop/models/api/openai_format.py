"""Requests and replies in the JSON of OpenAI's chat completions, whose form of tools chat templates share."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from worldloop.clips import Video, media_record
from worldloop.episode import Media, Message, Observation, Reply, png_base64
from worldloop.models.base import ANY_TOOL, Request
from worldloop.reasoning.tool_calls import (
    Json,
    Tools,
    images_after_results,
    read_call,
    read_calls,
    split_thought,
    tool_fields,
    tool_schemas,
)
from worldloop.text import valid_unicode


def request_body(request: Request) -> Json:
    sampling, tool = request.sampling, request.required_tool
    body = {
        "messages": _messages(request.messages),
        "tools": tool_schemas(request.tools) or None,
        "tool_choice": "required" if tool == ANY_TOOL else tool and {"type": "function", "function": {"name": tool}},
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p if sampling.top_p < 1 else None,
        "top_k": sampling.top_k,
        "seed": request.seed,
    }
    return {name: value for name, value in body.items() if value is not None}


def read_choice(choice: Mapping[str, Any], tools: Tools) -> Reply:
    message = choice["message"]
    text = message.get("content") or message.get("refusal") or ""
    text = valid_unicode(text if isinstance(text, str) else "".join(part.get("text", "") for part in text))
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    prefill = f"<think>{valid_unicode(reasoning)}</think>" if isinstance(reasoning, str) and reasoning else ""
    calls = tuple(map(read_call, message.get("tool_calls") or ())) if tools else ()
    if tools and not calls:  # a server leaves in the text the calls that it cannot parse
        thought, answer = split_thought(text)
        prose, calls = read_calls(answer, tools)
        text = thought + prose
    # DeepSeek needs its reasoning back in a conversation with tools, and only there.
    kept = valid_unicode(own) if tools and isinstance(own := message.get("reasoning_content"), str) else None
    return Reply(text, prefill, cut=choice.get("finish_reason") == "length", calls=calls, reasoning_content=kept)


def _messages(messages: Sequence[Message]) -> list[Json]:
    shown = images_after_results([m for m in messages if m.role != "system" or m.content.text])
    return [_message(message, fields) for message, fields in zip(shown, tool_fields(shown), strict=True)]


def _message(message: Message, fields: Json) -> Json:
    sent = {"role": message.role, "content": _content(message.content), **fields}
    sent.pop("name", None)  # which only templates take
    if message.reasoning_content is not None:
        sent["reasoning_content"] = message.reasoning_content
    for call, written in zip(message.calls, sent.get("tool_calls", ()), strict=True):
        if call.extra_content:  # such as Gemini's thought signature
            written["extra_content"] = json.loads(call.extra_content)
    return sent


def _content(content: Observation) -> str | list[Json]:
    if not content.media:
        return valid_unicode(content.text)
    return [sent for part in content.parts if part != "" for sent in _parts(part)]


def _parts(part: str | Media) -> list[Json]:
    """The API has no part for a video, so it goes as frames, each after its time."""
    if isinstance(part, str):
        return [{"type": "text", "text": valid_unicode(part)}]
    if isinstance(part, Image.Image):
        return [{"type": "image_url", "image_url": {"url": data_url(part)}}]
    if isinstance(part, Video):
        timed = zip(part.times, part.frames, strict=True)
        return [sent for time, frame in timed for one in (f"<{time:.2f} seconds>", frame) for sent in _parts(one)]
    return [{"type": "input_audio", "input_audio": {"data": media_record(part)["wav"], "format": "wav"}}]


def data_url(image: Image.Image) -> str:
    return "data:image/png;base64," + png_base64(image)
