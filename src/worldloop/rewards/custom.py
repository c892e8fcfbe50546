"""A user's reward: a function of one episode, a function of lists in TRL's form, or a subclass of `Reward`."""

import inspect
import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from worldloop.concurrency import all_of, awaited
from worldloop.envs.base import MAX_REWARD, as_number
from worldloop.envs.options import require_known, with_switches
from worldloop.episode import Episode, Reference
from worldloop.errors import EpisodeError, UsageError, suggest
from worldloop.objects import with_objects
from worldloop.plugins import blamed_on, import_named, require_call
from worldloop.recipes.rewards import BUILT_IN_PARTS, OwnRewardSettings
from worldloop.rewards.functions import Reward, RewardParts, by_turn

_KEYWORDS = inspect.Parameter.VAR_KEYWORD
_OF_COMPLETIONS = ("completions", "prompts", "completion_ids")


def _batch_parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """The parameters of a function in TRL's form, which takes a list for each. Any other function has none."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return {}
    needed = [one for at, one in enumerate(parameters.values()) if not at or one.default is one.empty]
    takes_lists = any(one.name in _OF_COMPLETIONS for one in needed) or (needed and needed[0].kind is _KEYWORDS)
    return parameters if takes_lists and needed[0].name != "episode" else {}


class _NoIds:
    """Stands for the ids of replies that were not sampled here. An empty list would give a false reward."""

    def _refuse(self, *_: object) -> Any:
        raise UsageError("a reward reads completion_ids, which only a local model's own replies have")

    __len__ = __iter__ = __getitem__ = _refuse


def batch_arguments(episode: Episode) -> dict[str, Any]:
    """The episode's item in each list that a function in TRL's form gets."""
    reference, first = episode.reference or Reference(), episode.turns[0].observation
    prompt = first.text if reference.prompt is None else reference.prompt
    texts = [turn.reply.text for turn in episode.turns]
    images = [image for seen in (*(message.content for message in episode.history), first) for image in seen.images]
    traces = [turn.reply.trace for turn in episode.turns if turn.reply.trace]
    known = {"answer": reference.answer} if reference.answer else {}
    return {
        **known,
        **({"image": images[0], "images": images} if images else {}),
        **reference.fields,
        "prompts": prompt,
        "completions": (
            [{"role": "assistant", "content": text} for text in texts] if isinstance(prompt, list) else "\n".join(texts)
        ),
        "completion_ids": [token for trace in traces for token in trace.ids] if traces else _NoIds(),
        "episodes": episode,
    }


class CustomReward(Reward):
    """Wraps a user's reward: checks and scales its result."""

    def __init__(self, settings: OwnRewardSettings) -> None:
        self.settings, self.name = settings, settings.name
        self.found = import_named(self.name, "reward", callable)
        self.instance = self.found if isinstance(self.found, Reward) else None
        is_class = isinstance(self.found, type)
        if not (issubclass(self.found, Reward) if is_class else callable(self.found)):
            raise UsageError(f"{self.name} must be a function of an episode, or a subclass of worldloop.Reward")
        if hasattr(self.found, "forward") and hasattr(self.found, "parameters"):
            raise UsageError(f"{self.name} is a model; pass a function that calls it, and returns the rewards")
        require_known(settings.label, self.found, settings.options)
        self.options = with_objects(with_switches(self.found, settings.options))
        self._batch = {} if is_class or self.instance else _batch_parameters(self.found)
        if is_class:
            with blamed_on(self.name):
                self.instance = self.found(**self.options)
        if self.instance:
            require_call(f"{self.name}.__call__", self.instance, "group")
        elif not self._batch:
            require_call(self.name, self.found, "episode", settings.options)

    @property
    def needs_columns(self) -> bool:
        return not set(self._needed()) <= set(_OF_COMPLETIONS)

    def check_columns(self, of_envs: Sequence[Collection[str]]) -> None:
        """Refuses a function in TRL's form that needs a column which no environment has."""
        known = sorted({name for names in of_envs for name in names})
        for name in self._needed():
            if name not in known:
                raise UsageError(
                    f'{self.name} takes "{name}", and the tasks have no such column; {suggest(name, known)}'
                )

    def _needed(self) -> list[str]:
        named = (one for one in self._batch.values() if one.kind not in (_KEYWORDS, one.VAR_POSITIONAL))
        return [one.name for one in named if one.default is one.empty and one.name not in self.options]

    async def _of_batch(self, group: Sequence[Episode]) -> Any:
        """As in TRL, a column that a task lacks is None, and None or NaN for a result means that it does not apply."""
        rows = list(map(batch_arguments, group))
        takes_all = any(one.kind is _KEYWORDS for one in self._batch.values())
        names = [*self._needed(), *(name for row in rows for name in row if takes_all or name in self._batch)]
        results = await awaited(self.found(**{name: [row.get(name) for row in rows] for name in names} | self.options))
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple):
            return results
        return [{} if one is None or (isinstance(one, float) and math.isnan(one)) else one for one in results]

    async def __call__(self, group: Sequence[Episode]) -> list[RewardParts]:
        with blamed_on(self.name):
            if self.instance:
                results = await awaited(self.instance(group))
            elif self._batch:
                results = await self._of_batch(group)
            else:
                results = await all_of([self._of_one(episode) for episode in group])
        if not isinstance(results, Sequence) or len(results) != len(group):
            raise UsageError(f"{self.name} must return a list with an item for each of the group's episodes")
        return [self._weighed(result, episode) for result, episode in zip(results, group, strict=True)]

    async def _of_one(self, episode: Episode) -> Any:
        with blamed_on(self.name):  # inside the task, where a SystemExit would stop the event loop
            return await awaited(self.found(episode, **self.options))

    def _weighed(self, result: Any, episode: Episode) -> RewardParts:
        if isinstance(result, EpisodeError):
            return result
        if isinstance(result, list | tuple):
            if len(result) != len(episode.turns):
                raise UsageError(f"{self.name} gave {len(result)} rewards for {len(episode.turns)} turns")
            return [self._parts(one) for one in result]
        return by_turn(self._parts(result), episode)

    def _parts(self, given: Any) -> dict[str, float]:
        parts = given if isinstance(given, Mapping) else {self.settings.label: given}
        for name, value in parts.items():
            if as_number(value, MAX_REWARD) is None:
                raise UsageError(
                    f"{self.name} must give finite numbers, not {value!r:.60}; the limit is ±{MAX_REWARD:g}"
                )
            if name in BUILT_IN_PARTS:
                raise UsageError(f'{self.name} has a part named "{name}", as a built-in reward is; rename it')
        return {str(name): self.settings.weight * float(value) for name, value in parts.items()}

    def state_dict(self) -> Any:
        with blamed_on(self.name):
            return json.loads(json.dumps(self.instance and self.instance.state_dict()))

    def load_state_dict(self, state: Any) -> None:
        if self.instance:
            with blamed_on(self.name):
                self.instance.load_state_dict(state)
