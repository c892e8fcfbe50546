"""Finds the sampled replies in a conversation that has come back as text."""

import hashlib
import itertools
import json
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, replace

from worldloop.endpoint.calls import Answer, Refusal, Sent
from worldloop.episode import Call, Message, Observation
from worldloop.reasoning.tool_calls import Tools, as_action

_MOST_ALIKE = 64


@dataclass(frozen=True)
class Given:
    """A reply that a program was given. `number` counts the session's replies.

    `message` has its token ids, and `before` are the messages that it answered.
    """

    answer: Answer
    message: Message
    before: tuple[Message, ...]
    number: int

    def is_sent_as(self, sent: Sent) -> bool:
        """Whether the message says the same, apart from spacing, the thought, the stop string and the form of JSON."""
        answer, message = self.answer, sent.message
        text, own = _squeezed(message.content.text), _squeezed(answer.text)
        if message.content.images:
            return False
        if answer.calls and not message.calls:  # Some programs write the calls out as text, with their ids.
            return text.startswith(own) and all(name in text for name in answer.calls)
        thoughts, stops = ("", _squeezed(f"<think>{answer.thought}</think>")), ("", _squeezed(answer.stop or ""))
        is_same = any(text == thought + own + stop for thought in thoughts for stop in stops)
        return is_same and list(map(_meaning, message.calls)) == list(map(_meaning, answer.calls.values()))


@dataclass(frozen=True)
class Matched:
    """A conversation with the sampled replies in place. `parent` is the last of those, which is message `start - 1`.

    `key` names the conversation as it was sent.
    """

    messages: tuple[Message, ...]
    parent: Given | None
    start: int
    key: bytes


class History:
    """The replies that have been given, by the conversation that each one followed."""

    def __init__(self, replies: MutableMapping[bytes, list[Given]]) -> None:
        self._replies = replies

    def match(self, conversation: Sequence[Sent], tools: Tools) -> Matched:
        """A reply is found only after all that came before it, tools included, so the model sees what was sent."""
        digest = hashlib.sha256(json.dumps(tools, sort_keys=True).encode())
        messages, parent, start = list[Message](), None, 0
        for sent in _in_order(conversation):
            message, key = sent.message, digest.digest()
            known = self._replies.get(key, []) if message.role == "assistant" else []
            if found := [given for given in known if given.is_sent_as(sent)]:
                parent = max(found, key=lambda given: (tuple(given.answer.calls) == sent.ids, given.number))
                # An API model has no ids to keep, and would refuse calls whose results come as the user's words.
                message = parent.message if parent.message.trace or message.calls else message
                messages, start = list(parent.before), len(parent.before) + 1  # so that each image is held once
            named = parent.number if found and parent else (message.role, _content(message), message.calls)
            digest.update(ascii(named).encode())
            messages.append(message)
        return Matched(tuple(messages), parent, start, digest.digest())

    def add(self, matched: Matched, given: Given) -> None:
        self._replies[matched.key] = [*self._replies.get(matched.key, [])[-_MOST_ALIKE + 1 :], given]


def _in_order(conversation: Sequence[Sent]) -> list[Sent]:
    """The system's first messages as one, and the results of tools in the order of their calls."""
    if not conversation or conversation[-1].message.role not in ("user", "tool"):
        raise Refusal("The conversation must end with a message of the user or a tool's result.", param="messages")
    ordered: list[Sent] = []
    for role, group in itertools.groupby(conversation, lambda sent: sent.message.role):
        run = list(group)
        if role == "system" and not ordered:
            parts = (part for sent in run for part in sent.message.content.parts)
            run = [Sent(replace(run[0].message, content=Observation(*parts)))] if run[1:] else run
        elif role == "tool":
            asked = ordered[-1].ids if ordered else ()
            if sorted(sent.ids[0] for sent in run) != sorted(asked):
                raise Refusal("Tools' results must follow their calls, with one for each call's id.", param="messages")
            run.sort(key=lambda sent: asked.index(sent.ids[0]))
        ordered += run
    return ordered


def _content(message: Message) -> list[str | int]:
    """The same for a string as for a list of parts that holds it."""
    runs = itertools.groupby(message.content.fingerprint(), lambda part: isinstance(part, str))
    return [part for is_text, run in runs for part in (["\n".join(map(str, run)).strip()] if is_text else run)]


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _meaning(call: Call) -> object:
    return json.loads(as_action(call)) if call.well_formed else call
