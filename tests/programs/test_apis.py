"""The three APIs, through their makers' own SDKs."""

import json
import threading

import anthropic
import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.programs.clients import CHAT_TOOLS, SCHEMA, TOOL, Script, png, serving, user
from worldloop.endpoint.calls import ApiCall
from worldloop.endpoint.session import answer_of, settled_text
from worldloop.episode import Call, Reply
from worldloop.errors import ContextFull, ModelError

CALLS = (Call("add", '{"a": 1, "b": 2}'), Call("add", '{"a": 3, "b": 4}'))
CALLING = Reply("Let me add.", prefill="<think>Two sums.</think>", calls=CALLS)
IMAGE = f"data:image/png;base64,{png('red')}"


def by_chat(served, stream):
    def ask(messages):
        settings = {"model": "m", "messages": messages, "tools": CHAT_TOOLS}
        if not stream:
            raw = served.openai().chat.completions.with_raw_response.create(**settings)
            return ChatCompletion.model_validate(raw.http_response.json()).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in served.openai().chat.completions.create(**settings, stream=True):
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    asked = user([{"type": "text", "text": "Add."}, {"type": "image_url", "image_url": {"url": IMAGE}}])
    first = ask(messages := [{"role": "developer", "content": "Be exact."}, asked])
    assert (first.finish_reason, first.message.content) == ("tool_calls", "Let me add.")
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": str(sum(json.loads(call.function.arguments).values()))}
        for call in reversed(first.message.tool_calls)
    ]
    return ask([*messages, first.message.model_dump(), *results]).message.content


def by_responses(served, stream, stored=False):
    def ask(items, **more):
        settings = {"model": "m", "instructions": "Be exact.", "tools": [{"type": "function", **TOOL}], **more}
        if not stream:
            raw = served.openai().responses.with_raw_response.create(input=items, **settings)
            return Response.model_validate(raw.http_response.json())
        with served.openai().responses.stream(input=items, **settings) as events:
            seen = list(events)
            text = "".join(one.delta for one in seen if one.type == "response.output_text.delta")
            assert text == events.get_final_response().output_text
            assert [one.sequence_number for one in seen] == [*range(len(seen))]
            return events.get_final_response()

    asked = user([{"type": "input_text", "text": "Add."}, {"type": "input_image", "image_url": IMAGE}])
    first = ask([asked])
    assert first.output_text == "Let me add."
    results = [
        {"type": "function_call_output", "call_id": one.call_id, "output": str(sum(json.loads(one.arguments).values()))}
        for one in first.output[1:]
    ]
    if stored:
        return ask(results, previous_response_id=first.id).output_text
    return ask([asked, *(item.model_dump(warnings=False) for item in first.output), *results]).output_text


def by_messages(served, stream):
    def ask(messages):
        tools = [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]
        settings = {"model": "m", "max_tokens": 100, "system": "Be exact.", "messages": messages, "tools": tools}
        if not stream:
            raw = served.anthropic().messages.with_raw_response.create(**settings)
            return anthropic.types.Message.model_validate(raw.http_response.json())
        with served.anthropic().messages.stream(**settings) as events:
            return events.get_final_message()

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png("red")}}
    first = ask([asked := user([{"type": "text", "text": "Add."}, image])])
    assert (first.stop_reason, first.content[0].text) == ("tool_use", "Let me add.")
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": str(sum(use.input.values()))}
        for use in first.content[1:]
    ]
    return ask([asked, {"role": "assistant", "content": first.content}, user(results)]).content[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("talk", [by_chat, by_responses, lambda *how: by_responses(*how, stored=True), by_messages])
def test_every_api_gives_the_model_the_same_conversation(talk, stream):
    with serving(model := Script([CALLING, "3 and 7."], pause=0.005 * stream)) as served:
        assert talk(served, stream) == "3 and 7."
    first, second = model.requests
    said = [(message.role, message.content.text, message.calls) for message in second.messages]
    expected = [("system", "Be exact.", ()), ("user", "Add.", ()), ("assistant", "Let me add.", CALLS)]
    assert said == [*expected, ("tool", "3", ()), ("tool", "7", ())] and list(second.tools) == [TOOL]
    assert first.messages[1].content.images[0].getpixel((0, 0)) == (255, 0, 0)
    assert served.session.recorded[1].matched.parent is served.session.recorded[0].given


def test_each_event_of_a_response_fits_the_sdks_own_schema():
    with serving(Script([CALLING], pause=0.005)) as served:
        body = {"input": "Add.", "stream": True, "tools": [{"type": "function", **TOOL}]}
        text = httpx2.post(f"{served.url}/v1/responses", json=body, headers={"x-api-key": served.key}).text
    events = [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data:")]
    assert [TypeAdapter(ResponseStreamEvent).validate_python(one).type for one in events][-1] == "response.completed"


def test_text_is_streamed_while_it_is_sampled_and_a_stop_string_is_left_out():
    with serving(Script(["One two three END four"], pause=0.1)) as served:
        create, pieces = served.openai().chat.completions.create, []
        for chunk in create(model="m", messages=[user("Go.")], stop="END", stream=True):
            pieces.append((chunk.choices[0].delta.content or "", len(served.session.recorded)))
        ended = served.anthropic().messages.create(
            model="m", max_tokens=9, messages=[user("Go.")], stop_sequences=["two"]
        )
    assert "".join(text for text, _ in pieces) == "One two three "
    assert sum(bool(text) for text, finished in pieces if not finished) > 1
    assert (ended.content[0].text, ended.stop_reason, ended.stop_sequence) == ("One ", "stop_sequence", "two")


@given(st.lists(st.sampled_from(["<think>", "</think>", "a", "b", " ", "\n", "ab", "<", "é"])), st.booleans())
def test_what_has_been_streamed_always_begins_the_answer(pieces, has_tools):
    whole, call = "".join(pieces), ApiCall([], "m", True, [TOOL] * has_tools, stop=("aba", "\n\n"))
    text = answer_of(Reply(whole), call, 0).text
    assert all(text.startswith(settled_text(whole[:end], call)) for end in range(len(whole) + 1))


def test_n_choices_a_cut_reply_and_calls_that_cannot_be_given():
    malformed = Reply("", calls=(CALLS[0], Call("", "{oops")))
    with serving(Script(["A", Reply("B", cut=True), "C", "D", CALLING, malformed])) as served:
        create = served.openai().chat.completions.create
        asked = {"model": "m", "messages": [user("Go.")], "tools": CHAT_TOOLS}
        assert [(c.message.content, c.finish_reason) for c in create(**asked, n=2).choices] == [
            ("A", "stop"),
            ("B", "length"),
        ]
        chunks = [chunk.choices[0] for chunk in create(**asked, n=2, stream=True)]
        assert {one.index: one.delta.content for one in chunks if one.delta.content} == {0: "C", 1: "D"}
        assert len(create(**asked, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        message = create(**asked).choices[0].message
    assert message.tool_calls is None and message.content.endswith("<tool_call>{oops</tool_call>")


def test_a_response_is_incomplete_only_at_the_programs_own_limit():
    with serving(Script([Reply("A", cut=True)])) as served:
        create = served.openai().responses.create
        found = [create(model="m", input="Go.", max_output_tokens=most).status for most in (None, 100, 5)]
    assert found == ["completed", "completed", "incomplete"]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"logprobs": True}, "logprobs is not supported"),
        ({"frequency_penalty": 0.5}, "frequency_penalty is not supported"),
        ({"n": 17}, "n must be from 1 to 16"),
        ({"max_tokens": "5"}, "max_tokens must be a whole number"),
        ({"tool_choice": "required"}, "asks for a tool that is not in tools"),
        ({"tools": [{"type": "custom"}]}, r"tools\[0\].type is not supported"),
        ({"metadata": nested(120)}, "nested deeper than 100"),
        ({"messages": []}, "must end with a message of the user"),
        ({"messages": [user("Hi."), {"role": "assistant", "content": "Sure"}]}, "must end with"),
        ({"messages": [{"role": "tool", "tool_call_id": "x", "content": "1"}]}, "must follow their calls"),
        ({"messages": [user([{"type": "input_audio"}])]}, r"messages\[0\].content\[0\].type is not supported"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "file:///a.png"}}])]}, "must be a data URL"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": IMAGE[:-60]}}])]}, "an image that is damaged"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(settings, message):
    with serving(model := Script(["A"])) as served, pytest.raises(openai.BadRequestError, match=message) as caught:
        served.openai().chat.completions.create(**{"model": "m", "messages": [user("Go.")], **settings})
    assert caught.value.type == "invalid_request_error" and not model.requests


def test_errors_come_in_each_apis_own_form():
    asked = {"model": "m", "max_tokens": 5, "messages": [user("Go.")]}
    with serving(Script([ContextFull("no room"), ContextFull("no room"), ModelError("down")])) as served:
        with pytest.raises(openai.AuthenticationError):
            served.openai(api_key="other").chat.completions.create(**asked)
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            served.anthropic(api_key="other").messages.create(**asked)
        with pytest.raises(anthropic.BadRequestError, match=r"tools\[0\].type.*invalid_request_error"):
            served.anthropic().messages.create(**asked, tools=[{"type": "bash_20250124", "name": "bash"}])
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            served.anthropic().messages.count_tokens(model="m", messages=[user("Go.")])
        with pytest.raises(openai.BadRequestError, match="Previous response with id"):
            served.openai().responses.create(model="m", input="Go.", previous_response_id="resp_1")
        with pytest.raises(openai.BadRequestError, match=r"text\.format\.type"):
            served.openai().responses.create(model="m", input="Go.", text={"format": {"type": "json_object"}})
        with pytest.raises(anthropic.APIStatusError, match="request_too_large"):
            served.anthropic().messages.create(**asked, system="x" * 2**25)
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError, match="too long") as caught:
                served.openai().chat.completions.create(**asked, stream=stream)
            assert caught.value.code == "context_length_exceeded"
        with pytest.raises(openai.InternalServerError, match="down"):
            served.openai().chat.completions.create(**asked)
        assert [model.id for model in served.openai().models.list()] == ["worldloop"]


def test_a_retry_counts_once_and_a_deliberate_repeat_twice():
    with serving(model := Script(["First.", "Second.", "Third."], pause=0.25)) as served:
        asked = {"model": "m", "messages": [user("Go.")]}
        assert (
            served.openai(timeout=1.0, max_retries=5).chat.completions.create(**asked).choices[0].message.content
            == "First."
        )
        assert len(model.requests) == 1
        create = served.openai().chat.completions.create
        assert create(**asked).choices[0].message.content == "Second."
        same = [
            threading.Thread(target=create, kwargs=asked | {"extra_headers": {"Idempotency-Key": "k"}}) for _ in "ab"
        ]
        [thread.start() for thread in same]
        [thread.join() for thread in same]
    assert [one.reply.text for one in served.session.recorded] == ["First.", "Second.", "Third."]
