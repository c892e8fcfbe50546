"""Plays held-out tasks, and caches finished episodes so that an evaluation can resume."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worldloop.envs.base import EnvSpec
from worldloop.envs.loading import source_file
from worldloop.envs.options import as_switch
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Split, Task, Tasks
from worldloop.episode import Ending, Episode, Representation, derive_seed
from worldloop.errors import ContextFull, EnvError, PromptError, UsageError
from worldloop.models.base import Request
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import Actor, play
from worldloop.runs.episodes import as_record, from_record
from worldloop.runs.files import remove
from worldloop.runs.result_cache import CachedResults, key_of
from worldloop.runs.watcher import Watcher, activity

if TYPE_CHECKING:
    from worldloop.models.policy_model import PolicyModel

CHECKED_ROWS = 1000


@dataclass(frozen=True)
class CachedEpisodes:
    """One environment's finished episodes under given `conditions`. A failed episode is never cached."""

    results: CachedResults
    conditions: str
    representation: Representation

    def get(self, task: Task) -> Episode | None:
        record = self.results.get(key_of(self.conditions, task.seed, task.group))
        return from_record(record) if record else None

    def put(self, episode: Episode) -> None:
        if episode.ending is not Ending.FAILED:
            self.results.put(
                key_of(self.conditions, episode.seed, episode.group), as_record(episode, self.representation)
            )


def _last_edit(path: Path) -> int | None:
    try:
        return max(one.stat().st_mtime_ns for one in [path.expanduser(), *path.expanduser().glob("*")])
    except (OSError, ValueError, RuntimeError):  # An option need not be a path.
        return None


class EpisodeCache:
    """The finished episodes of an evaluation. With no file, it keeps nothing."""

    def __init__(self, path: Path | None, representation: Representation) -> None:
        self._path, self._representation = path, representation
        self._results: CachedResults | None = None

    def of(self, spec: EnvSpec, *conditions: Any) -> CachedEpisodes | None:
        if self._path is None:
            return None
        self._results = self._results or CachedResults(self._path)
        files = [source_file(spec.name), *(value for value in spec.options.values() if isinstance(value, str))]
        edited = [_last_edit(Path(file)) for file in files if file]
        env = [spec.name, spec.label, repr(sorted(spec.options.items())), spec.max_turns, spec.actions_per_turn, edited]
        return CachedEpisodes(self._results, key_of(env, *conditions), self._representation)

    def clear(self) -> None:
        if self._path:
            remove(self._path)


def repeated(tasks: Sequence[Task], samples: int) -> list[Task]:
    """Repeats each task. Each further sample has a group and a random stream of its own."""
    return [
        replace(task, group=task.group + sample * len(tasks), stream=derive_seed(task.stream, sample))
        if sample
        else task
        for task in tasks
        for sample in range(samples)
    ]


async def play_held_out(
    actor: Actor,
    tasks: Sequence[Task],
    split: Split,
    agent: Agent,
    pool: EnvPool,
    concurrency: int,
    watcher: Watcher,
    cached: CachedEpisodes | None = None,
) -> list[Episode]:
    """Rolls out the tasks that are not `cached` yet, and returns the episodes of all."""
    earlier = [cached.get(task) if cached else None for task in tasks]
    open_tasks = [task for task, episode in zip(tasks, earlier, strict=True) if episode is None]

    def finish(episode: Episode) -> None:
        if cached:
            cached.put(episode)
        watcher.advance()

    with watched(watcher, tasks, split, len(tasks) - len(open_tasks)):
        played = iter(await play(actor, open_tasks, agent, pool, concurrency=concurrency, on_episode=finish))
    return [episode or next(played) for episode in earlier]


async def check_rows(
    tasks: Tasks, agent: Agent, pool: EnvPool, policy: "PolicyModel", seeds: Sequence[int] | None = None
) -> None:
    """Refuses a table with a row that the model's processor or context cannot take, unless bad rows are skipped.

    Past `CHECKED_ROWS`, and with `skip_bad_rows`, such a row is named and skipped when its turn comes. Any
    environment is refused whose kinds of clip the model cannot take.
    """
    from worldloop.inference.engine import SequenceState  # It imports torch.
    from worldloop.inference.parity import check_clips
    from worldloop.models.renderer import processor_errors

    if tasks.clips:
        with suppress(PromptError):  # That is one task's fault, and is named with it.
            check_clips(policy, tasks.clips)
    seeds = (seeds or tasks.declared_seeds(CHECKED_ROWS))[:CHECKED_ROWS] if tasks.content_digest else []
    seeds = [] if tasks.is_program else seeds  # Its prompts are its own.
    skips, first_fault, fitting = as_switch(tasks.spec.options.get("skip_bad_rows")), "", 0
    for seed in seeds:
        with suppress(EnvError):  # The rollout counts that.
            async with pool.borrow(tasks.spec) as handle:
                seen, own = await handle.reset(seed), agent.required_to_use(handle.env.strategy)
                start = Episode("", seed, (), Ending.FAILED, instructions=own.instructions(handle, None))
                messages = own.messages(replace(start, history=tuple(handle.env.history), last_observation=seen))
                try:
                    if chat := handle.env.recorded_chat:
                        limit = policy.context_limit(own.sampling.max_context)
                        with processor_errors():
                            next(policy.renderer.chat_traces(chat, handle.env.tools, limit))
                    else:
                        SequenceState.asked_by(Request(messages, own.sampling), policy)
                    fitting += 1
                except (ContextFull, PromptError) as error:
                    row = chat.where if chat else handle.env.row_name(seed)  # type: ignore[attr-defined]
                    more = " or raise agent.max_context" * isinstance(error, ContextFull)
                    first_fault = first_fault or f"{row}: {error}; fix the row{more}"
        if fitting if skips else first_fault:
            break
    if first_fault and not (skips and fitting):
        rest = "No other row fits either" if skips else "To pass over such rows, set the option skip_bad_rows=true"
        raise UsageError(f"{first_fault}. {rest}")


def watched(watcher: Watcher, tasks: Sequence[Task], split: Split, done: int = 0) -> AbstractContextManager[None]:
    labels = {task.env.label for task in tasks}
    return activity(watcher, f"{split}, {min(labels)}" if len(labels) == 1 else split, len(tasks), done)
