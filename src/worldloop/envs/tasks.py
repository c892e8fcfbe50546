"""Which tasks are for training, for validation and for the test."""

import hashlib
import itertools
import logging
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeVar, get_args

from worldloop.envs.base import Env, EnvSpec
from worldloop.envs.pool import EnvHandle, EnvPool
from worldloop.episode import Clip, derive_seed
from worldloop.errors import EnvError, UsageError

log = logging.getLogger(__name__)

Split = Literal["train", "validation", "test"]

Part = tuple[float, float]
"""A range from 0 to 1, in which a hash of its key places each training task."""
Item = TypeVar("Item")
WHOLE: Part = (0.0, 1.0)

_SPLIT_NAMES: Mapping[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    "test": "test",
}
_PATIENCE = 2000  # seeds in a row that may give no new task of the split
_FAILURES = 5  # seeds in a row on which reset may fail


def split_of(key: str) -> Split:
    """8 keys in 10 are for training, 1 for validation and 1 for the test."""
    bucket = derive_seed("split", key) % 10
    return "test" if bucket == 0 else "validation" if bucket == 1 else "train"


def fill_empty(splits: Mapping[Split, list[Item]], order: Sequence[Split]) -> None:
    """Chance may leave a split of a short list empty. It then gets the last of the largest, if that can spare one."""
    for split in order:
        if not splits[split] and len(largest := max(splits.values(), key=len)) > 1:
            splits[split].append(largest.pop())


def split_named(name: str) -> Split | None:
    """The split that a dataset means by one of the usual names."""
    return _SPLIT_NAMES.get(name.lower())


@dataclass(frozen=True)
class Task:
    """An episode to play. `stream` seeds the agent's choices. Episodes of a group share `env` and `seed`."""

    env: EnvSpec
    seed: int
    group: int
    stream: int


@dataclass(frozen=True)
class Epochs:
    """A stage's way through its finite environments: from `first_step` on, `tasks` a step, in shuffled epochs.

    Up to `retries` further draws in a step replace filtered groups. They follow a shuffled order of their own, so that
    a step's first draw never depends on the rewards of the steps before it.
    """

    first_step: int
    tasks: int
    retries: int = 0


class Tasks:
    """The tasks of one environment."""

    def __init__(
        self,
        spec: EnvSpec,
        pool: EnvPool,
        keyed: bool,
        declared: Mapping[str, Sequence[int]] | None,
        reply_tokens: int | None = None,
        asks_questions: bool = False,
        content_digest: str | None = None,
        holds_chats: bool = False,
        clips: Sequence[Clip] = (),
    ) -> None:
        self.spec, self.reply_tokens, self.asks_questions = spec, reply_tokens, asks_questions
        self.content_digest = content_digest  # Only a table has one.
        self.holds_chats = holds_chats
        self.clips = clips  # One of each kind that its first task begins with.
        self._pool, self._keyed, self._declared = pool, keyed, declared
        self._held_out: dict[tuple[Split, int], list[Task]] = {}
        self._shuffled: dict[tuple[str, Part], tuple[list[int], Iterator[int]]] = {}
        self._placed: dict[tuple[int, Part], bool] = {}
        self._failures = 0

    @classmethod
    async def open(cls, spec: EnvSpec, pool: EnvPool) -> "Tasks":
        async with pool.borrow(spec) as handle:
            declared = await handle.splits()
            if declared is not None:
                _check_splits(spec, declared)
            seen = await handle.reset(some_seeds(declared, 1)[0])
            clips = list({part.kind: part for part in seen.parts if isinstance(part, Clip)}.values())
            keyed, env = await handle.task_key() is not None, handle.env
            _warn_of_few_turns(spec, env, handle.max_turns, handle.actions_per_turn)
            asks_questions = env.reference is not None and handle.max_turns == 1
            digest = getattr(env, "content_digest", None)
            has_chats = bool(env.recorded_chat)
            return cls(spec, pool, keyed, declared, env.reply_tokens, asks_questions, digest, has_chats, clips)

    @property
    def is_program(self) -> bool:
        return self.spec.name == "program"

    @property
    def held_out(self) -> bool:
        """False if the splits differ only by seed, so that a test task may also be trained on."""
        return self._keyed or self._declared is not None

    @property
    def fingerprint(self) -> str | None:
        """A digest of a finite environment's splits. It changes when a table gains, loses or rewords a row."""
        splits = self._declared and [list(self._declared[split]) for split in get_args(Split)]
        return hashlib.sha256(repr(splits).encode()).hexdigest()[:16] if splits else None

    def size(self, split: Split) -> int | None:
        """The number of tasks in a split, or None if they are generated. Refuses a split that has none."""
        if self._declared is not None and not self._declared[split]:
            counts = ", ".join(f"{len(self._declared[one])} {one}" for one in get_args(Split))
            fix = f"add tasks, put some in the split {split}, or use another with eval's --split"
            raise UsageError(f"{self.spec.label} has no {split} tasks (it has {counts}); {fix}")
        return None if self._declared is None else len(self._declared[split])

    def has(self, split: Split) -> bool:
        return self._declared is None or bool(self._declared[split])

    def declared_seeds(self, most: int) -> list[int]:
        """Up to `most` seeds of a finite environment, spread evenly over all its tasks."""
        seeds = [seed for split in get_args(Split) for seed in self._declared[split]] if self._declared else []
        return seeds[:: -(-len(seeds) // most) or 1]

    async def training_seed(self, generator: random.Random, part: Part = WHOLE) -> int:
        self.size("train")
        for _ in range(_PATIENCE):
            seed = generator.choice(self._declared["train"]) if self._declared else generator.getrandbits(31)
            if await self._trains_on(seed, part):
                return seed
        raise self._empty("train", part)

    async def shuffled_seed(self, order: str, position: int, part: Part = WHOLE) -> int:
        """The training task at `position` in a finite environment's epochs, each of which `order` shuffles anew."""
        size = self.size("train")
        assert self._declared and size
        drawn, coming = self._shuffled.setdefault((order, part), ([], _epochs(self._declared["train"], order)))
        passed_over = 0
        while len(drawn) <= position:
            if await self._trains_on(seed := next(coming), part):
                drawn.append(seed)
            elif not drawn and (passed_over := passed_over + 1) == size:
                raise self._empty("train", part)
        return drawn[position]

    async def epoch_size(self, part: Part = WHOLE) -> int | None:
        """The training tasks in `part`, or None if they are generated."""
        if self._declared is None or part == WHOLE:
            return self.size("train")
        return sum([await self._trains_on(seed, part) for seed in self._declared["train"]])

    async def _trains_on(self, seed: int, part: Part) -> bool:
        if self._declared and (part == WHOLE or (seed, part) in self._placed):
            return self._placed.get((seed, part), True)
        key = await self._identify(seed, "train", by_content=False)
        inside = key is not None and part[0] <= derive_seed("part", key) / 2**31 < part[1]
        if self._declared:
            self._placed[seed, part] = inside
        return inside

    async def first(self, split: Split, count: int) -> list[Task]:
        """The split's first `count` distinct tasks, or all that it has. They are the same in every run."""
        if (split, count) not in self._held_out:
            self.size(split)
            seeds = await self._search(split, count) if self._declared is None else self._declared[split][:count]
            if len(seeds) < count:
                log.warning("%s has only %d distinct %s tasks, not %d", self.spec.label, len(seeds), split, count)
            self._held_out[split, count] = [
                Task(self.spec, seed, index, derive_seed(split, index)) for index, seed in enumerate(seeds)
            ]
        return self._held_out[split, count]

    async def _search(self, split: Split, count: int) -> list[int]:
        found: dict[object, int] = {}
        last_found = 0
        for seed in itertools.count():
            if len(found) == count or seed - last_found > _PATIENCE:
                break
            identity = await self._identify(seed, split, by_content=True)
            if identity is not None and identity not in found:
                found[identity], last_found = seed, seed
        if not found:
            raise self._empty(split)
        return list(found.values())

    async def _identify(self, seed: int, split: Split, *, by_content: bool) -> object | None:
        """What tells the seed's task from others, or None if it is in another split."""
        if not self._keyed:
            return seed if self._declared or split_of(f"seed {seed}") == split else None
        try:
            async with self._pool.borrow(self.spec) as handle:
                observation = await handle.reset(seed)
                key = await _key(handle)
        except EnvError as error:
            self._failures += 1
            if self._failures >= _FAILURES:
                raise
            log.warning("seed %d is passed over, since its split is unknown: %s", seed, error)
            return None
        self._failures = 0
        if not self._declared and split_of(key) != split:
            return None
        return (key, observation.fingerprint()) if by_content else key

    def _empty(self, split: Split, part: Part = WHOLE) -> UsageError:
        if part != WHOLE:
            return UsageError(
                f"{self.spec.label} has no training task in a stage's task_fraction; raise it, or add tasks"
            )
        return UsageError(
            f"{self.spec.label} has no {split} task in {_PATIENCE} seeds; "
            "make task_key() tell more tasks apart, or declare them with splits()"
        )


def _epochs(seeds: Sequence[int], order: str) -> Iterator[int]:
    for epoch in itertools.count():
        yield from random.Random(f"{order} {epoch}").sample(seeds, len(seeds))


async def _key(handle: EnvHandle) -> str:
    if (key := await handle.task_key()) is None:
        raise EnvError(f"{handle.spec.label}: task_key() must name every task or none")
    return key


def some_seeds(declared: Mapping[str, Sequence[int]] | None, count: int) -> list[int]:
    """Seeds that the environment is sure to take."""
    if declared is None:
        return list(range(count))
    return list(itertools.islice(itertools.chain(*(declared[split] for split in get_args(Split))), count))


def _warn_of_few_turns(spec: EnvSpec, env: Env, max_turns: int, actions_per_turn: int) -> None:
    allowed = max_turns * actions_per_turn
    if allowed < env.fewest_actions:
        problem = f"no task of {spec.label} can be solved: each needs {env.fewest_actions} actions or more"
    elif allowed < (env.most_actions or 0):
        problem = f"some tasks of {spec.label} may not be solvable: they can need {env.most_actions} actions"
    else:
        return
    enough = math.ceil(max(env.fewest_actions, env.most_actions or 0) / actions_per_turn)
    remedy = f"raise max_turns (--max-turns) to {enough} or more"
    log.warning("%s, and max_turns=%d allows %d; %s", problem, max_turns, allowed, remedy)


def _check_splits(spec: EnvSpec, declared: Mapping[str, Sequence[int]]) -> None:
    for split in get_args(Split):
        if not isinstance(declared.get(split), Sequence) or not any(declared.values()):
            raise EnvError(f'{spec.label}: splits() must give a list for "{split}", and one seed or more in all')
    for one, other in itertools.combinations(get_args(Split), 2):
        if shared := set(declared[other]).intersection(declared[one]):
            raise EnvError(f"{spec.label}: splits() has seed {min(shared)} in both {one} and {other}")


async def draw(
    mix: Sequence[Tasks],
    seed: int,
    step: int,
    groups: int | range,
    group_size: int,
    part: Part = WHOLE,
    epochs: Epochs | None = None,
) -> list[Task]:
    """A step's training tasks, with environments chosen by weight. They depend on (seed, step, group) alone.

    Without `epochs`, a finite environment's tasks are drawn with replacement, as generated ones are.
    """
    weights, tasks = tuple(source.spec.weight for source in mix), []
    for group in range(groups) if isinstance(groups, int) else groups:
        index, generator = _choose_env(weights, seed, step, group)
        source = mix[index]
        if epochs is None or source.size("train") is None:
            task_seed = await source.training_seed(generator, part)
        elif group < epochs.tasks:
            position = _positions(weights, seed, epochs).at(step, group)
            task_seed = await source.shuffled_seed(f"{seed} {epochs.first_step}", position, part)
        else:
            position = (step - epochs.first_step) * epochs.tasks * epochs.retries + group - epochs.tasks
            task_seed = await source.shuffled_seed(f"{seed} {epochs.first_step} retries", position, part)
        tasks += [Task(source.spec, task_seed, group, generator.getrandbits(63)) for _ in range(group_size)]
    return tasks


def _choose_env(weights: Sequence[float], seed: int, step: int, group: int) -> tuple[int, random.Random]:
    """The index of a group's environment, and the group's random stream."""
    generator = random.Random(f"{seed} {step} {group}")
    return generator.choices(range(len(weights)), weights)[0], generator


class _Positions:
    """For each group of a stage, how many groups before it had the same environment."""

    def __init__(self, weights: Sequence[float], seed: int, epochs: Epochs) -> None:
        self._weights, self._seed, self._epochs = weights, seed, epochs
        self._counts: Counter[int] = Counter()
        self._known: list[int] = []

    def at(self, step: int, group: int) -> int:
        first, tasks = self._epochs.first_step, self._epochs.tasks
        while len(self._known) <= (wanted := (step - first) * tasks + group):
            steps, number = divmod(len(self._known), tasks)
            index, _ = _choose_env(self._weights, self._seed, first + steps, number)
            self._known.append(self._counts[index])
            self._counts[index] += 1
        return self._known[wanted]


_positions = lru_cache(maxsize=4)(_Positions)
