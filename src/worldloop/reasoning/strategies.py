"""Reasoning strategies: what a reply must look like, and how it is read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from worldloop.episode import Reply, Representation, State
from worldloop.reasoning.states.text import TextState
from worldloop.reasoning.tool_calls import as_action, response, split_thought
from worldloop.text import prompt

LABEL = "**Environment Observation:**"
INSTRUCTION_LABEL = "**Simulation Instruction:**"
OPEN, CLOSE = "<predicted_observation>", "</predicted_observation>"

_PREDICTION_TAG = re.compile(r"</?(?:think|predicted_observation)>", re.IGNORECASE)
_LABEL = re.compile(r"\A\s*(?:\*\*)?Environment Observation:(?:\*\*)?[ \t]*", re.IGNORECASE)


def write_prediction(observation: str, reasoning: str = "") -> str:
    return (f"<think>{reasoning}</think>\n" if reasoning else "") + f"{OPEN}\n{observation}\n{CLOSE}"


def read_prediction(reply: str) -> tuple[str, str, bool]:
    """The reasoning, the prediction, and whether that stood in closed tags.

    The prediction is the last answer block after the reasoning, or with no tag all that follows the reasoning.
    """
    end = _reasoning_end(reply)
    reasoning, rest = _PREDICTION_TAG.sub("", reply[:end]).strip(), reply[end:]
    *before, answer = re.split(OPEN, rest, flags=re.IGNORECASE)
    answer, *after = re.split(CLOSE, answer, flags=re.IGNORECASE)
    return reasoning, without_label(answer), bool(before and after)


def without_label(observation: str) -> str:
    """Space at the start of the first line is content, as in the output of `wc`."""
    return re.sub(r"\A\s*\n", "", _LABEL.sub("", observation)).rstrip()


def _reasoning_end(reply: str) -> int:
    """Think tags inside an answer are content, and answer tags inside reasoning are drafts."""
    tags = [(tag[0].lower(), tag.end()) for tag in _PREDICTION_TAG.finditer(reply)]
    names = [name for name, _ in tags]
    last_open = max((index for index, name in enumerate(names) if name == OPEN), default=-1)
    end, thinking, answering = 0, False, False
    for index, (name, after) in enumerate(tags):
        # A lone </think> closes reasoning that the prompt opened, in which an answer's tag may have been mentioned.
        if name == "</think>" and (thinking or not answering or (not end and index < last_open)):
            end, thinking, answering = after, False, False
        elif name == "<think>" and not answering:
            thinking, start = True, after
        elif not thinking and name in (OPEN, CLOSE):
            answering = name == OPEN
    if thinking and not any(name == OPEN and after > start for name, after in tags):
        return end if last_open >= 0 and tags[last_open][1] > end else len(reply)
    return end


_TAG = re.compile(r"(</?(?:think|observation|reasoning|prediction|answer)>)")
_THINK_TAG = re.compile(r"</?think>")


@dataclass(frozen=True)
class Parsed:
    """A reply's fields by name. The actions are in `answer`."""

    fields: Mapping[str, str]
    well_formed: bool


class Strategy(Protocol):
    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the parts of a reply, `answer` last."""

    def instructions(self, actions_per_turn: int, separator: str) -> str:
        """What to tell the agent about the format."""

    def parse(self, reply: Reply) -> Parsed:
        """Reads whatever fields the reply has."""

    def actions(self, parsed: Parsed, actions_per_turn: int, separator: str) -> tuple[str, ...]:
        """What to play."""

    def write(self, fields: Mapping[str, str]) -> str:
        """A well-formed reply with these fields."""


@dataclass(frozen=True)
class Tagged:
    """A strategy whose replies are `form`, with text in place of each `{field}`."""

    form: str

    @cached_property
    def fields(self) -> tuple[str, ...]:
        return tuple(re.findall(r"\{(\w+)\}", self.form))

    def instructions(self, actions_per_turn: int, separator: str) -> str:
        answer = "answer" if actions_per_turn == 1 else "answers"
        return "\n".join(
            [
                prompt("reasoning", "format", form=self.write(dict.fromkeys(self.fields, "..."))),
                *(prompt("reasoning", name) for name in self.fields[:-1]),
                prompt("reasoning", answer, count=actions_per_turn, separator=separator),
            ]
        )

    def write(self, fields: Mapping[str, str]) -> str:
        return self.form.format(**fields)

    def parse(self, reply: Reply) -> Parsed:
        whole = reply.whole
        readings = [(self.form, whole), *([(self.form, reply.text)] if reply.prefill else [])]
        thought, rest = _native_thought(reply)
        if thought:
            # The form may follow the model's own thought, or the empty one that its template wrote. Such a model
            # seldom opens a second thought, so the form's think tags may be missing.
            readings += [(self.form, rest), (_THINK_TAG.sub("", self.form.replace("{think}", "")), rest)]
        for form, reading in readings:
            if (fields := _match(form, reading)) is not None:
                if "think" in self.fields:
                    fields.setdefault("think", _THINK_TAG.sub("", thought).strip())
                return Parsed(fields, well_formed=True)
        found = {name: text for name in self.fields if (text := _last_block(whole, name)) is not None}
        return Parsed(found, well_formed=False)

    def actions(self, parsed: Parsed, actions_per_turn: int, separator: str) -> tuple[str, ...]:
        return split_actions(parsed.fields.get("answer", ""), actions_per_turn, separator)


def _match(form: str, text: str) -> dict[str, str] | None:
    expected, pieces = _TAG.split(form), _TAG.split(text)
    if pieces[1::2] != expected[1::2]:
        return None
    between = list(zip(expected[::2], pieces[::2], strict=True))
    if any(piece.strip() for slot, piece in between if not slot):
        return None
    return {slot.strip("{}"): piece.strip() for slot, piece in between if slot}


def _native_thought(reply: Reply) -> tuple[str, str]:
    """The thought that a model which thinks natively begins with, in its tags, and the rest of its reply."""
    if not (reply.thinks or reply.prefill) or not reply.whole.lstrip().startswith("<think>"):
        return "", reply.whole
    thought, end, rest = reply.whole.partition("</think>")
    return thought + end, rest.lstrip("\n")


class Raw:
    """The reply, after any native thought, is the action. The environment's instructions say how to write it."""

    fields: tuple[str, ...] = ("answer",)

    def instructions(self, actions_per_turn: int, separator: str) -> str:
        return ""

    def parse(self, reply: Reply) -> Parsed:
        thought, rest = _native_thought(reply)
        return Parsed({"answer": rest}, well_formed=True) if _is_closed(thought) else Parsed({}, well_formed=False)

    def actions(self, parsed: Parsed, actions_per_turn: int, separator: str) -> tuple[str, ...]:
        return (parsed.fields["answer"],) if "answer" in parsed.fields else ()

    def write(self, fields: Mapping[str, str]) -> str:
        return fields["answer"]


class Verbatim(Raw):
    """`raw` for an environment that requires it, and so reads the thought itself. Only an empty one is left out."""

    def parse(self, reply: Reply) -> Parsed:
        thought, rest = _native_thought(reply)
        is_templates = reply.prefill and _is_closed(reply.prefill) and not _THINK_TAG.sub("", thought).strip()
        return Parsed({"answer": rest if is_templates else reply.whole}, well_formed=True)


class NextObservation(Raw):
    """A world model's reply. Its action is its prediction, which may be empty."""

    fields = ("think", "answer")

    def parse(self, reply: Reply) -> Parsed:
        reasoning, prediction, tagged = read_prediction(reply.whole)
        return Parsed({"think": reasoning, "answer": prediction}, well_formed=tagged)

    def write(self, fields: Mapping[str, str]) -> str:
        return write_prediction(fields["answer"], fields.get("think", ""))


class ToolCallStrategy(Raw):
    """Native function calling. The answer has one line of JSON for each call, and none if any is malformed."""

    fields = ("think", "answer")

    def parse(self, reply: Reply) -> Parsed:
        thought, text = (part.strip() for part in split_thought(reply.whole))
        calls = reply.calls or (response(text),)
        readable = all(call.well_formed for call in calls)
        fields = {
            "think": _TAG.sub("", thought).strip(),
            "answer": "\n".join(map(as_action, calls)) if readable else "",
        }
        return Parsed(fields, well_formed=readable and bool(reply.calls or text))

    def actions(self, parsed: Parsed, actions_per_turn: int, separator: str) -> tuple[str, ...]:
        return tuple(filter(None, parsed.fields["answer"].split("\n")))

    def write(self, fields: Mapping[str, str]) -> str:
        """The reply's text, to which a model's own template adds the calls."""
        return (f"<think>{fields['think']}</think>" if fields.get("think") else "") + fields["answer"]


def _is_closed(thought: str) -> bool:
    return not thought or "</think>" in thought


def _last_block(text: str, name: str) -> str | None:
    before, closed, _ = text.rpartition(f"</{name}>")
    _, opened, content = before.rpartition(f"<{name}>")
    return content.strip() if opened and closed else None


def split_actions(answer: str, actions_per_turn: int, separator: str) -> tuple[str, ...]:
    """The actions in an answer. Those past the turn's limit are dropped; with a limit of 1 it is never split."""
    pieces = [answer] if actions_per_turn == 1 else answer.split(separator)
    return tuple(piece.strip() for piece in pieces if piece.strip())[:actions_per_turn]


_OBSERVATION = "<observation>{observation}</observation>"
_REASONING = "<reasoning>{reasoning}</reasoning>"
_PREDICTION = "<prediction>{prediction}</prediction>"
_ANSWER = "<answer>{answer}</answer>"

STRATEGIES: Mapping[str, Strategy] = {
    "no_think": Tagged(_ANSWER),
    "free_think": Tagged("<think>{think}</think>" + _ANSWER),
    "state_estimation": Tagged(f"<think>{_OBSERVATION}{_REASONING}</think>{_ANSWER}"),
    "transition_modeling": Tagged(f"<think>{_REASONING}{_PREDICTION}</think>{_ANSWER}"),
    "world_modeling": Tagged(f"<think>{_OBSERVATION}{_REASONING}{_PREDICTION}</think>{_ANSWER}"),
    "tool_call": ToolCallStrategy(),
    "next_observation": NextObservation(),
    "raw": Raw(),
}
VERBATIM = "verbatim"
"""`raw`, with no system message where there are no instructions."""
REQUIRED_STRATEGIES: Mapping[str, Strategy] = {**STRATEGIES, "raw": Verbatim(), VERBATIM: Verbatim()}
"""What each name means when an environment requires it."""


STATEMENT_FIELDS = {"state": "observation", "prediction": "prediction"}
"""The name of each statement's accuracy and reward, and the field of the reply that holds it."""


def stated_truths(strategy: Strategy, before: State | None, after: State | None) -> dict[str, State]:
    """The state that each of the strategy's statements is about, by the statement's name."""
    truths = {"state": before, "prediction": after}
    return {
        name: truth
        for name, field in STATEMENT_FIELDS.items()
        if field in strategy.fields and (truth := truths[name]) is not None
    }


def statement_accuracy(
    strategy: Strategy, parsed: Parsed, before: State | None, after: State | None, representation: Representation
) -> dict[str, float]:
    """I(stated state, s_t) and I(predicted state, s_t+1), where a rule can tell. 0 if malformed."""
    return {
        name: float(truth.score(parsed.fields[STATEMENT_FIELDS[name]], representation)) if parsed.well_formed else 0.0
        for name, truth in stated_truths(strategy, before, after).items()
        if not isinstance(truth, TextState)
    }
