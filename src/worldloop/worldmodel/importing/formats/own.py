"""worldloop's own files: stored episodes, and trajectories."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast, get_args

from pydantic import TypeAdapter

from worldloop.envs.tasks import Split
from worldloop.episode import Ending, Observation, Step
from worldloop.records.messages import LogModel
from worldloop.records.skips import Unusable
from worldloop.runs.files import FORMAT_VERSION
from worldloop.worldmodel.importing.formats.base import flat_tools
from worldloop.worldmodel.importing.run import ONLY_IMAGE, LoggedRun, without_thought
from worldloop.worldmodel.trajectory import DomainName, Trajectory, Transition

_TRAJECTORY = TypeAdapter(Trajectory)


class Part(LogModel):
    text: str = ""
    png: str = ""


class Result(LogModel):
    text: str
    reward: float
    terminated: bool
    truncated: bool
    success: bool
    valid: bool
    instruction: str = ""

    @property
    def step(self) -> Step:
        return Step(Observation(self.text), **self.model_dump(exclude={"text"}))


class StoredTurn(LogModel):
    observation: list[Part]
    actions: list[str]
    results: list[Result]


class StoredEpisode(LogModel):
    env: str
    seed: int
    source: str
    instructions: str
    ending: Ending
    success: bool
    turns: list[StoredTurn]
    last_observation: list[Part]
    rules: str = ""
    tools: Any = None
    domain: str = "text"
    initial_state: str | None = None


def matches(record: Any) -> bool:
    return isinstance(record, dict) and "format_version" in record and "turns" in record


def read(record: Any) -> LoggedRun:
    if record["format_version"] != FORMAT_VERSION:
        raise Unusable("a format version that this release cannot read; upgrade worldloop")
    if "env" in record:
        return _from_episode(StoredEpisode.model_validate(record))
    stored = _TRAJECTORY.validate_python(record)
    # A split that came from a hash is written down, since a pseudonym or a new id would change the hash.
    return LoggedRun(replace(stored, split=stored.own_split), states_domain=True)


def _from_episode(episode: StoredEpisode) -> LoggedRun:
    outcomes = list(_outcomes(episode))
    known = episode.domain in get_args(DomainName)
    opening = episode.turns[0].observation if episode.turns else []
    task = "\n".join(part.text for part in opening if not part.png)
    trajectory = Trajectory(
        f"{episode.env}-{episode.seed}",
        cast(DomainName, episode.domain) if known else "text",
        tuple(outcome for outcome in outcomes if isinstance(outcome, Transition)),
        task=task,
        instructions=episode.rules or episode.instructions,
        tools=flat_tools(episode.tools),
        initial_state=episode.initial_state or task,
        success=None if episode.ending is Ending.FAILED else episode.success,
        split=next((split for split in get_args(Split) if split in episode.source), None),
        source="episodes",
    )
    return LoggedRun(
        trajectory, tuple(outcome for outcome in outcomes if isinstance(outcome, str)), states_domain=known
    )


def _outcomes(episode: StoredEpisode) -> Iterator[Transition | str]:
    """Yields each action's transition, or the reason that it has none."""
    observations = [*(turn.observation for turn in episode.turns), episode.last_observation]
    for turn, seen_next in zip(episode.turns, observations[1:], strict=True):
        if not turn.actions:
            yield "a reply with no action"
        for action, result in zip(turn.actions, turn.results, strict=False):
            if not result.text.strip() and any(part.png for part in seen_next):
                yield ONLY_IMAGE
            else:
                yield Transition.of(without_thought(action), result.step)
