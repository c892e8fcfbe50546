"""Builds the conversation that asks for a trajectory's next observation. The user acts, and the model answers."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, cast

from worldloop.episode import Message, Observation
from worldloop.reasoning.strategies import INSTRUCTION_LABEL, LABEL, write_prediction
from worldloop.text import prompt
from worldloop.worldmodel.changes import apply_changes, write_changes
from worldloop.worldmodel.domains import DOMAINS, Domain, strings_in
from worldloop.worldmodel.settings import Style
from worldloop.worldmodel.trajectory import Status, Trajectory, Transition, state_before

INSTRUCTION_TITLE = "Simulation instruction"

_OUTCOME = re.compile(
    r"\n?\*\*Outcome:\*\* (running|invalid|ended|solved), reward (-?\d{1,20}(?:\.\d+)?(?:e[+-]\d\d)?)\Z"
)


class Logs(Protocol):
    def context(self, action: str, tokens: int, without_task: str | None = None) -> list[Transition]: ...


@dataclass(frozen=True)
class Question:
    """A request for one observation, with its true answer.

    `prompts` end with the one to answer, and `responses` answer those before it. `current_prompt` is the last without
    its closing instruction. `before` is the state that the last of the `actions` was taken in. `examples` are
    the prompts and responses of logged turns, which stand right before the last prompt. With `changes`, the model
    writes only how the truth differs from `before`.
    """

    domain: Domain
    system: str
    prompts: tuple[str, ...]
    responses: tuple[str, ...]
    current_prompt: str
    actions: tuple[str, ...]
    before: str
    truth: str
    instruction: str = ""
    examples: tuple[tuple[str, str], ...] = ()
    changes: bool = False

    @property
    def target(self) -> str:
        """What the model should write."""
        return _as_changes(self.before, self.truth) if self.changes else self.truth

    def rebuilt(self, written: str) -> str:
        """The observation that the model's prediction stands for."""
        screen, outcome = split_outcome(written)
        return apply_changes(self.before, screen) + outcome if self.changes else written

    @property
    def history(self) -> list[Message]:
        pairs = [*zip(self.prompts, self.responses, strict=False), *self.examples]
        return [m for p, r in pairs for m in (Message("user", Observation(p)), Message("assistant", Observation(r)))]

    @property
    def messages(self) -> list[Message]:
        first, last = Message("system", Observation(self.system)), Message("user", Observation(self.prompts[-1]))
        return [first, *self.history, last]

    @property
    def output(self) -> str:
        return self.domain.output(self.actions[-1], self.truth)

    @property
    def writer(self) -> int | None:
        """The latest earlier action, counted from 1, that wrote a word of the output, if there is one.

        Such a turn is state-dependent. Words in the system prompt or in the turn's own action do not count.
        """
        news = vocabulary(self.output) - vocabulary(self.system) - vocabulary(self.actions[-1])
        writers = [number for number, action in enumerate(self.actions[:-1], start=1) if news & vocabulary(action)]
        return max(writers, default=None)


def vocabulary(text: str) -> set[str]:
    return {word for string in strings_in(text) for word in re.findall(r"[^\W\d]\w{2,}", string.lower())}


def ask(trajectory: Trajectory, index: int, style: Style, template: int = 0, logs: Logs | None = None) -> Question:
    """Returns the question about turn `index`, counted from 0.

    A logged training turn's question leaves out what the `logs` have from its own task, which would give it away.
    """
    first = 0 if style.history is None else max(index - style.history, 0)
    turns = list(trajectory.turns[first : index + 1])
    domain = DOMAINS[trajectory.domain]
    if changes := style.changes and domain.screen:  # Each prompt has the screen that its response changes.
        turns = [replace(turn, state=state_before(trajectory, at)) for at, turn in enumerate(turns, start=first)]
    elif style.history is not None:
        turns[0] = replace(turns[0], state=state_before(trajectory, first))

    def written(turn: Transition) -> str:
        return _as_changes(turn.state, shown(turn, style)) if changes else shown(turn, style)

    prompts = [action_message(number, turn, domain) for number, turn in enumerate(turns, start=1)]
    own_task = trajectory.task_name if trajectory.own_split == "train" and turns[-1].source is None else None
    logged = logs.context(turns[-1].action, style.grounding, own_task) if logs else []
    closing = f"\n{prompt('worldmodel', 'ask')}" * style.tags
    # A small model copies the form of earlier replies, and ignores examples that stand inside a prompt.
    reply = write_prediction if style.tags else observation_message
    return Question(
        domain,
        system_prompt(trajectory, style if logs else style.model_copy(update={"grounding": 0}), template),
        (*prompts[:-1], prompts[-1] + closing),
        tuple(observation_message(written(turn)) for turn in turns[:-1]),
        prompts[-1],
        tuple(turn.action for turn in turns),
        state_before(trajectory, index),
        shown(turns[-1], style),
        turns[-1].instruction,
        tuple((action_message(None, turn, domain) + closing, reply(written(turn))) for turn in logged),
        changes,
    )


def system_prompt(trajectory: Trajectory, style: Style, template: int = 0) -> str:
    """Returns the task and the action space, with any initial state, demonstrations and instruction."""
    logged = prompt("worldmodel", "logged") if style.grounding else ""
    instruction = {"Logged turns": logged, INSTRUCTION_TITLE: trajectory.instruction}
    if trajectory.system:
        return _with_sections(trajectory.system, instruction)
    domain = DOMAINS[trajectory.domain]
    templates, actions = domain.texts("System"), domain.texts("Actions")
    if domain.name == "text" and trajectory.instructions:
        actions = [trajectory.instructions]
    if domain.name != "terminal":
        actions += [json.dumps(tool, ensure_ascii=False) for tool in trajectory.tools]
    sections = {
        "Actions": "\n".join(actions),
        "Outcomes": prompt("worldmodel", "outcomes") if style.outcomes else "",
        "Changes": prompt("worldmodel", "changes") if style.changes and domain.screen else "",
        "The agent's task": "" if trajectory.initial_state else trajectory.task,
        # With a short history, each prompt has the state in it instead.
        "Initial state": trajectory.initial_state if style.history is None else "",
        "Demonstrations": trajectory.demonstrations,
    }
    return _with_sections(templates[template % len(templates)], sections | instruction)


def action_message(number: int | None, turn: Transition, domain: Domain) -> str:
    """A turn with no number is one from the logs."""
    title = "Logged in another run" if number is None else f"Turn {number}"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", turn.action))])
    state = f"**Current State:**\n{turn.state}\n" if turn.state else ""
    instruction = f"{INSTRUCTION_LABEL} {turn.instruction}\n" if turn.instruction else ""
    return f"### {title}\n{state}{instruction}**Action:**\n{fence}{domain.fence}\n{turn.action}\n{fence}"


def observation_message(observation: str) -> str:
    return f"{LABEL}\n{observation}"


def shown(turn: Transition, style: Style) -> str:
    """Returns what the model has to write for a turn."""
    outcome = f"\n**Outcome:** {turn.status}, reward {turn.reward or 0:g}" if style.outcomes else ""
    return turn.observation.rstrip() + outcome


def read_outcome(action: str, prediction: str) -> Transition | None:
    """Returns the turn that a prediction with an outcome describes, or None if it has none."""
    if not (found := _OUTCOME.search(prediction)):
        return None
    return Transition(action, prediction[: found.start()], reward=float(found[2]), status=cast(Status, found[1]))


def split_outcome(text: str) -> tuple[str, str]:
    """Returns an observation, and any outcome's line that follows it."""
    found = _OUTCOME.search(text)
    return (text[: found.start()], found[0]) if found else (text, "")


def _as_changes(before: str, text: str) -> str:
    screen, outcome = split_outcome(text)
    return write_changes(before, screen) + outcome


def _with_sections(opening: str, sections: dict[str, str]) -> str:
    parts: Sequence[str] = [f"# {title}\n{text}" for title, text in sections.items() if text]
    return "\n\n".join([opening, *parts])
