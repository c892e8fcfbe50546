"""Stored episodes: one JSON line each, with their images inside."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from worldloop.clips import media_record, restored_media
from worldloop.episode import (
    Ending,
    Episode,
    Message,
    Observation,
    Reference,
    Reply,
    Representation,
    State,
    Step,
    Turn,
)
from worldloop.reasoning.states.grid import GridState
from worldloop.reasoning.states.text import TextState
from worldloop.reasoning.tool_calls import written
from worldloop.runs.files import decode, encode, read_lines, remove, write_text

_REFERENCE_KEYS = ("answer", "category", "checked")
_LONGEST_SIDE = 512
_SAMPLED_TOGETHER = 8

Item = TypeVar("Item")


class EpisodeStore:
    """Stored episodes, in a file for each step and source, such as `step-000050-validation.jsonl`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, step: int, source: str, episodes: Sequence[Episode], representation: Representation) -> None:
        if episodes:
            lines = [encode({"step": step, "source": source, **as_record(e, representation)}) for e in episodes]
            write_text(self.folder / f"step-{step:06d}-{source}.jsonl", "".join(lines))

    def load(self) -> list[dict[str, Any]]:
        return [episode for path in self._files() for episode in read_lines(path)]

    def sets(self) -> list[tuple[int, str]]:
        """The step and the source of each file."""
        return [(_step_of(path), path.stem.split("-", 2)[2]) for path in self._files()]

    def sample(self, most: int, most_bytes: int) -> list[dict[str, Any]]:
        """Reads episodes evenly over the run, and always some from its last training step and its last test.

        Each gains its `line` in its file, and the number that are `stored` there.
        """
        paths = self._files()
        last = {path.stem.split("-")[2]: path for path in paths}
        chosen = {*evenly(paths, most // _SAMPLED_TOGETHER), *(last[one] for one in ("train", "test") if one in last)}
        episodes = []
        for path in (path for path in paths if path in chosen):
            with suppress(FileNotFoundError):  # a run in progress thins its episodes
                lines = list(enumerate(path.read_bytes().splitlines(), start=1))
                fitting = most_bytes * len(lines) // max(path.stat().st_size, 1)
                some = evenly(lines, max(min(most, fitting) // len(chosen), 1))
                episodes += [
                    decode(line, f"{path}:{number}") | {"line": number, "stored": len(lines)}
                    for number, line in some
                    if line.strip()
                ]
        return episodes

    def drop_evaluations(self, step: int) -> None:
        for path in self._files():
            if _step_of(path) == step and not path.stem.endswith("-train"):
                remove(path)

    def drop_after(self, step: int) -> None:
        for path in self._files():
            if _step_of(path) > step:
                remove(path)

    def thin(self, most: int) -> None:
        """Removes files where they stand closest together, until `most` episodes are left. Tests go last."""
        counts = {path: path.read_bytes().count(b"\n") for path in self._files()}
        while sum(counts.values()) > most:
            candidates = [path for path in counts if "test" not in path.name] or list(counts)
            neighbours = zip(candidates, candidates[1:], candidates[2:], strict=False)
            gaps = {path: _step_of(after) - _step_of(before) for before, path, after in neighbours}
            crowded = min(gaps, key=gaps.__getitem__, default=candidates[0])
            remove(crowded)
            del counts[crowded]

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("step-[0-9]*-*.jsonl"), key=lambda path: (_step_of(path), path.name))


def evenly(items: Sequence[Item], most: int) -> list[Item]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _step_of(path: Path) -> int:
    return int(path.name.split("-")[1])


@dataclass(frozen=True)
class _RestoredGrid(TextState):
    """A grid's state in words. It keeps its synonyms, so that a restored episode is stored as it first was."""

    synonyms: dict[str, list[str]]


def _synonyms(episode: Episode) -> dict[str, Any]:
    """The words for a grid's objects, with which the report reads a statement as the reward did."""
    state = episode.turns[0].state_before if episode.turns else None
    if isinstance(state, _RestoredGrid):
        return {"synonyms": state.synonyms}
    if not isinstance(state, GridState):
        return {}
    return {"synonyms": {kind: list(state.synonyms.get(kind, ())) for kind in state.objects}}


def as_record(episode: Episode, representation: Representation) -> dict[str, Any]:
    return {
        "env": episode.env,
        "seed": episode.seed,
        "task_key": episode.task_key,
        "group": episode.group,
        "instructions": episode.instructions,
        "ending": episode.ending,
        "success": episode.success,
        "error": episode.error,
        "history": [{"role": message.role, "text": message.content.text} for message in episode.history],
        "tools": episode.tools,
        "domain": episode.domain,
        "rules": episode.rules,
        "strategy": episode.strategy,
        "initial_state": episode.initial_state,
        "metric": episode.metric,
        "score": episode.score,
        "reference": episode.reference and {key: getattr(episode.reference, key) for key in _REFERENCE_KEYS},
        **({"chat": True} if episode.chat else {}),
        "turns": [_turn(turn, representation) for turn in episode.turns],
        "last_observation": _observation(episode.last_observation or Observation()),
    } | _synonyms(episode)


def _turn(turn: Turn, representation: Representation) -> dict[str, Any]:
    def describe(state: State | None) -> str | None:
        return None if state is None else state.describe(representation)

    return {
        "observation": _observation(turn.observation),
        "reply": written(turn.reply),
        "cut": turn.reply.cut,
        "policy_version": turn.reply.version,
        "fields": dict(turn.fields),
        "actions": turn.actions,
        "results": [_result(step) for step in turn.results],
        "well_formed": turn.well_formed,
        "valid": turn.valid,
        "state_before": describe(turn.state_before),
        "state_after": describe(turn.state_after),
        "accuracy": dict(turn.accuracy),
        "rewards": dict(turn.rewards),
        **({"advantages": turn.advantages} if turn.advantages else {}),
        **({"call": {"number": turn.call.number, "parent": turn.call.parent}} if turn.call else {}),
    }


def _result(step: Step) -> dict[str, Any]:
    flags = {name: bool(getattr(step, name)) for name in ("terminated", "truncated", "success", "valid")}
    measures = {name: float(value) for name, value in step.measures.items()}
    return {
        "text": step.observation.text,
        "reward": step.reward,
        **flags,
        "measures": measures,
        "reading": step.reading,
        "instruction": step.instruction,
    }


def _observation(observation: Observation) -> list[dict[str, Any]]:
    return [{"text": one} if isinstance(one, str) else media_record(one, _LONGEST_SIDE) for one in observation.parts]


def from_record(record: dict[str, Any]) -> Episode:
    """Restores what a record keeps of an episode: no tokens, states in words, and images only between turns."""
    same = ("env", "seed", "task_key", "group", "instructions", "success", "error", "domain", "rules", "strategy")
    return Episode(
        **{key: record[key] for key in (*same, "initial_state", "metric")},
        ending=Ending(record["ending"]),
        history=tuple(Message(message["role"], Observation(message["text"])) for message in record["history"]),
        reference=Reference(**record["reference"]) if record.get("reference") else None,
        tools=tuple(record["tools"]),
        turns=tuple(_restored_turn(turn, record.get("synonyms")) for turn in record["turns"]),
        last_observation=_restored_observation(record["last_observation"]),
    )


def _restored_turn(turn: dict[str, Any], synonyms: dict[str, list[str]] | None) -> Turn:
    def state(text: str) -> TextState:
        return TextState(text) if synonyms is None else _RestoredGrid(text, synonyms)

    before, after = (None if turn[key] is None else state(turn[key]) for key in ("state_before", "state_after"))
    return Turn(
        _restored_observation(turn["observation"]),
        Reply(turn["reply"], cut=turn["cut"], version=turn["policy_version"]),
        **{key: turn[key] for key in ("fields", "well_formed", "valid", "accuracy", "rewards")},
        actions=tuple(turn["actions"]),
        state_before=before,
        state_after=after,
        results=tuple(Step(Observation(step.pop("text")), **step) for step in map(dict, turn["results"])),
    )


def _restored_observation(parts: list[dict[str, Any]]) -> Observation:
    return Observation(*(part["text"] if "text" in part else restored_media(part) for part in parts))
