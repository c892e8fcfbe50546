"""Which tasks are for training, for validation and for the test."""

import hashlib
import itertools
import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

from worldloop.envs.handle import EnvHandle, EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.episode import derive_seed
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
    ) -> None:
        self.spec, self.reply_tokens, self.asks_questions = spec, reply_tokens, asks_questions
        self._pool, self._keyed, self._declared = pool, keyed, declared
        self._held_out: dict[tuple[Split, int], list[Task]] = {}
        self._failures = 0

    @classmethod
    async def open(cls, spec: EnvSpec, pool: EnvPool) -> "Tasks":
        async with pool.borrow(spec) as handle:
            declared = await handle.splits()
            if declared is not None:
                _check_splits(spec, declared)
            await handle.reset(some_seeds(declared, 1)[0])
            keyed, env = await handle.task_key() is not None, handle.env
            return cls(
                spec, pool, keyed, declared, env.reply_tokens, env.reference is not None and handle.max_turns == 1
            )

    @property
    def held_out(self) -> bool:
        """False if the splits differ only by seed, so that a test task may also be trained on."""
        return self._keyed or self._declared is not None

    @property
    def fingerprint(self) -> str | None:
        """Of a finite environment's splits. It changes when a table gains, loses or rewords a row."""
        splits = self._declared and [list(self._declared[split]) for split in get_args(Split)]
        return hashlib.sha256(repr(splits).encode()).hexdigest()[:16] if splits else None

    def size(self, split: Split) -> int | None:
        """None if the tasks are generated. Refuses a split that has none."""
        if self._declared is not None and not self._declared[split]:
            counts = ", ".join(f"{len(self._declared[one])} {one}" for one in get_args(Split))
            mend = f"add tasks, put some in the split {split}, or use another with eval's --split"
            raise UsageError(f"{self.spec.label} has no {split} tasks (it has {counts}); {mend}")
        return None if self._declared is None else len(self._declared[split])

    async def training_seed(self, generator: random.Random, part: Part = WHOLE) -> int:
        self.size("train")
        for _ in range(_PATIENCE):
            seed = generator.choice(self._declared["train"]) if self._declared else generator.getrandbits(31)
            if self._declared and part == WHOLE:
                return seed
            key = await self._identify(seed, "train", by_content=False)
            if key is not None and part[0] <= derive_seed("part", key) / 2**31 < part[1]:
                return seed
        if part != WHOLE:
            raise UsageError(f"{self.spec.label} has no training task in a stage's share; raise it, or add tasks")
        raise self._empty("train")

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

    def _empty(self, split: Split) -> UsageError:
        return UsageError(
            f"{self.spec.label} has no {split} task in {_PATIENCE} seeds; "
            "make task_key() tell more tasks apart, or declare them with splits()"
        )


async def _key(handle: EnvHandle) -> str:
    if (key := await handle.task_key()) is None:
        raise EnvError(f"{handle.spec.label}: task_key() must name every task or none")
    return key


def some_seeds(declared: Mapping[str, Sequence[int]] | None, count: int) -> list[int]:
    """Seeds that the environment is sure to take."""
    if declared is None:
        return list(range(count))
    return list(itertools.islice(itertools.chain(*(declared[split] for split in get_args(Split))), count))


def _check_splits(spec: EnvSpec, declared: Mapping[str, Sequence[int]]) -> None:
    for split in get_args(Split):
        if not isinstance(declared.get(split), Sequence) or not any(declared.values()):
            raise EnvError(f'{spec.label}: splits() must give a list for "{split}", and one seed or more in all')
    for one, other in itertools.combinations(get_args(Split), 2):
        if shared := set(declared[other]).intersection(declared[one]):
            raise EnvError(f"{spec.label}: splits() has seed {min(shared)} in both {one} and {other}")


async def draw(
    mix: Sequence[Tasks], seed: int, step: int, groups: int | range, group_size: int, part: Part = WHOLE
) -> list[Task]:
    """A step's training tasks, with environments chosen by weight. They depend on (seed, step, group) alone."""
    tasks = []
    for group in range(groups) if isinstance(groups, int) else groups:
        generator = random.Random(f"{seed} {step} {group}")
        (source,) = generator.choices(mix, [source.spec.weight for source in mix])
        task_seed = await source.training_seed(generator, part)
        tasks += [Task(source.spec, task_seed, group, generator.getrandbits(63)) for _ in range(group_size)]
    return tasks
