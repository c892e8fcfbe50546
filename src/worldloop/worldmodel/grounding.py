"""What the training logs say about a call: its answer, if that still holds, or else the turns that bear on it."""

import json
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

from worldloop.reasoning.tool_calls import from_action
from worldloop.text import prompt
from worldloop.worldmodel.domains import leaves
from worldloop.worldmodel.scoring import is_error
from worldloop.worldmodel.trajectory import Trajectory, Transition, read_trajectories

CHARACTERS_PER_TOKEN = 3
"""The budget is counted in characters, since an API model's tokenizer is not known. JSON takes about this many."""

_READING_VERBS = frozenset(
    "get list search find read lookup look query fetch view show describe count calculate think".split()  # noqa: SIM905
)
_WRITING_VERBS = frozenset("and or then set add create update delete remove mark save write".split())  # noqa: SIM905
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORD = re.compile(r"\w+")
_SHARED_WORLDS = ("mcp", "search")
_MOST_ANSWERS = 64  # of one call that are tried, and of one term's turns that are ranked
_MOST_TURNS = 8
_MOST_TERMS = 200
_HEADINGS = 100  # characters that a prompt puts around a turn
_LEAST_SHOWN = 200  # characters of a result that is cut to fit


@dataclass(frozen=True, slots=True)
class _Call:
    """An action. `key` is the same for any spelling of its JSON, and `terms` are the words of its arguments."""

    tool: str
    key: str
    terms: frozenset[str]

    @classmethod
    def of(cls, action: str) -> Self:
        if not (call := from_action(action)).well_formed:
            return cls("", action.strip(), _words(action))
        arguments = json.loads(call.arguments)
        values = " ".join(str(value) for _, value in leaves(arguments) if isinstance(value, str | int | float))
        return cls(call.name, json.dumps([call.name, arguments], sort_keys=True), _words(values))


@dataclass(frozen=True, slots=True)
class _Write:
    """A call that may have changed something. `terms` are its arguments' words, and the ids in its result."""

    call: _Call
    terms: frozenset[str]
    reaches_all: bool

    def may_change(self, call: _Call, answer: frozenset[str]) -> bool:
        is_unaimed = self.reaches_all or not self.call.terms or not call.terms or call.tool == self.call.tool
        return is_unaimed or not (self.terms.isdisjoint(call.terms) and self.terms.isdisjoint(answer))


@dataclass(slots=True)
class _Logged:
    """A logged turn, with the `writes` before it that may have changed its answer, and up to two of its `tasks`."""

    turn: Transition
    tool: str
    writes: int
    count: int = 0
    tasks: tuple[str, ...] = ()


def _words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.lower()))


def _ids(words: Iterable[str]) -> frozenset[str]:
    """The words that have both digits and letters, or are long numbers."""
    return frozenset(word for word in words if not word.isalpha() and re.search(r"\d", word) and len(word) > 4)


@dataclass
class LoggedTurns:
    """An index of trajectories' turns. A tool only reads if its name or its schema says so, or it is `read_only`."""

    read_only: Collection[str] = ()
    _logged: list[_Logged] = field(default_factory=list)
    _answers: dict[int, list[_Logged]] = field(default_factory=dict)
    _by_term: defaultdict[str, "array[int]"] = field(default_factory=lambda: defaultdict(partial(array, "I")))
    _by_tool: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of_file(cls, path: str | Path, read_only: Collection[str] = ()) -> Self:
        """Held-out trajectories are left out, so that nothing of them is ever replayed or shown."""
        return cls.of((one for one in read_trajectories(path) if one.own_split == "train"), read_only)

    @classmethod
    def of(cls, trajectories: Iterable[Trajectory], read_only: Collection[str] = ()) -> Self:
        logs, distinct = cls(read_only), dict[tuple[int, int, str], _Logged]()
        for trajectory in (one for one in trajectories if not one.instruction):
            writes: list[_Write] = []
            for turn in trajectory.turns:
                call, answer = _Call.of(turn.action), _words(turn.observation)
                # An instructed turn shows a fault, and a last one a verdict on its own task.
                if not turn.instruction and turn.status not in ("ended", "solved"):
                    name = (_name_of(trajectory, call), _bearing(writes, call, answer), turn.observation)
                    if (logged := distinct.get(name)) is None:
                        logged = distinct[name] = _Logged(turn, call.tool, name[1])
                        logs._add(logged, name[0], call.terms | _ids(answer))
                    logged.count += 1
                    logged.tasks = tuple(dict.fromkeys([*logged.tasks, trajectory.task_name]))[:2]
                writes += logs._writes_of(trajectory, [turn])
        return logs

    def has(self, trajectory: Trajectory, action: str) -> bool:
        """Whether the logs have this very call, whatever came before it."""
        return _name_of(trajectory, _Call.of(action)) in self._answers

    def replay(self, trajectory: Trajectory, action: str) -> Transition | None:
        """The logs' most frequent answer to the call, among those after the same writes as the trajectory has made.

        Only the writes that may have changed that answer count.
        """
        call = _Call.of(action)
        if not (answers := self._answers.get(_name_of(trajectory, call))):
            return None
        writes = list(self._writes_of(trajectory, trajectory.turns))
        for logged in sorted(answers, key=lambda one: -one.count)[:_MOST_ANSWERS]:
            if logged.writes == _bearing(writes, call, _words(logged.turn.observation) if writes else frozenset()):
                return Transition(action, logged.turn.observation, "", logged.turn.reward, logged.turn.status)
        return None

    def context(self, action: str, tokens: int, without_task: str | None = None) -> list[Transition]:
        """The logged turns that bear on a call, with the best one last. Only that one is cut to fit."""
        room, shown = tokens * CHARACTERS_PER_TOKEN, list[Transition]()
        for logged in self._ranked(_Call.of(action), without_task) if room > 0 else ():
            turn, left = logged.turn, room - _HEADINGS - len(logged.turn.action)
            if len(turn.observation) > left and not shown and left > _LEAST_SHOWN:
                cut = prompt("worldmodel", "logged_cut")
                turn = replace(turn, observation=turn.observation[: left - len(cut)] + cut)
            if len(turn.observation) <= left:
                shown.insert(0, replace(turn, state=""))
                room = left - len(turn.observation)
        return shown

    def _ranked(self, call: _Call, without_task: str | None) -> list[_Logged]:
        """By the rarity of the words that they share with the call. The best one of the same tool comes first."""
        scores: Counter[int] = Counter()
        for term in sorted(call.terms & self._by_term.keys() if call.terms else ())[:_MOST_TERMS]:
            holders = self._by_term[term]
            for index in holders[:_MOST_ANSWERS]:
                scores[index] += math.log(1 + len(self._logged) / len(holders))  # type: ignore[assignment]
        scores.update(dict.fromkeys(self._by_tool.get(call.tool, [])[:_MOST_ANSWERS], 0))
        found = [self._logged[index] for index, _ in scores.most_common()]
        found = [logged for logged in found if logged.tasks != (without_task,)]
        same_tool = [logged for logged in found if logged.tool == call.tool][:1]
        return [*same_tool, *(logged for logged in found if logged not in same_tool)][:_MOST_TURNS]

    def _add(self, logged: _Logged, name: int, terms: Iterable[str]) -> None:
        for term in terms:
            self._by_term[term].append(len(self._logged))
        self._by_tool[logged.tool].append(len(self._logged))
        self._answers.setdefault(name, []).append(logged)
        self._logged.append(logged)

    def _writes_of(self, trajectory: Trajectory, turns: Sequence[Transition]) -> Iterator[_Write]:
        for turn in turns:
            call = _Call.of(turn.action)
            if not _has_shared_world(trajectory, call):  # A command may change anything, even if it fails.
                yield _Write(call, frozenset(), True)
            elif not (self._only_reads(trajectory, call.tool) or turn.status == "invalid" or _has_failed(turn)):
                yield _Write(call, call.terms | _ids(_words(turn.observation)), False)

    def _only_reads(self, trajectory: Trajectory, name: str) -> bool:
        schema = next((tool for tool in trajectory.tools if tool.get("name") == name), {})
        if isinstance(hints := schema.get("annotations"), dict) and "readOnlyHint" in hints:
            return bool(hints["readOnlyHint"])
        words = [word.lower() for word in _NAME_WORD.findall(name.rpartition("__")[2])]
        return name in self.read_only or (
            bool(words) and words[0] in _READING_VERBS and _WRITING_VERBS.isdisjoint(words)
        )


def _has_failed(turn: Transition) -> bool:
    """An instructed fault, such as a time-out, may have come after the change."""
    return is_error(turn.observation) and not turn.instruction


def _has_shared_world(trajectory: Trajectory, call: _Call) -> bool:
    return bool(call.tool) and trajectory.domain in _SHARED_WORLDS


def _name_of(trajectory: Trajectory, call: _Call) -> int:
    """Names a call in its world. Tools serve all tasks from one, unless a task has an initial state of its own."""
    state = trajectory.initial_state
    if _has_shared_world(trajectory, call):
        return hash(("" if state == trajectory.task else state, call.key))
    return hash((trajectory.domain, state or trajectory.task, call.key))


def _bearing(writes: Sequence[_Write], call: _Call, answer: frozenset[str]) -> int:
    return hash(tuple(write.call.key for write in writes if write.may_change(call, answer)))
