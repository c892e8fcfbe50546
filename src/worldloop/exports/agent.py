"""A trained agent that a program drives, one observation at a time."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from worldloop.concurrency import run_blocking
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Tasks
from worldloop.episode import Ending, Episode, Message, Observation, Step, Turn, derive_seed
from worldloop.errors import ContextFull, UsageError, suggest
from worldloop.model_loader import check_planner, load_model, load_planner, run_of
from worldloop.models.base import Model, Request
from worldloop.reasoning.tool_calls import flat_tools
from worldloop.recipes.schema import AgentSettings, ModelSettings
from worldloop.recipes.sources import ModelSource
from worldloop.recipes.validation import validate
from worldloop.rollout.agent import Agent, screen_size
from worldloop.rollout.plans import Choice, Planner
from worldloop.runs.agent_file import NAME, AgentFile, Prompt
from worldloop.runs.folder import RunFolder


@dataclass(frozen=True)
class Decision:
    """What an agent made of an observation.

    Args:
        actions: What to play, in order. A reply with no readable action has none.
        text: The reply.
        fields: The reply's parts by name, such as `observation`, `prediction` and `answer`.
        well_formed: Whether the reply has its strategy's format.
    """

    actions: tuple[str, ...]
    text: str
    fields: Mapping[str, str]
    well_formed: bool


class TrainedAgent:
    """What `load_agent` returns. It plays one episode at a time."""

    def __init__(
        self, model: Model, settings: AgentSettings, prompts: Mapping[str, Prompt], planner: Planner | None = None
    ) -> None:
        self._model, self._prompts = model, prompts
        self._configured = replace(Agent.from_settings(settings), planner=planner)
        self._episodes = itertools.count()
        self._episode: Episode | None = None

    def reset(
        self,
        instructions: str | None = None,
        *,
        env: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        history: Sequence[Message] = (),
        seed: int | None = None,
    ) -> None:
        """Begins an episode. `instructions`, `tools` and `history` are an `Env`'s, and `env` is one's label."""
        if env is None and len(self._prompts) > 1:
            raise UsageError(f"the run had several environments; pass one as env: {', '.join(self._prompts)}")
        if (env := env or next(iter(self._prompts))) not in self._prompts:
            raise UsageError(f'the run had no environment "{env}"; {suggest(env, self._prompts)}')
        self._prompt = prompt = self._prompts[env]
        self._agent = self._configured.required_to_use(prompt.strategy).on(self._model)
        self._episode = Episode(
            env,
            next(self._episodes) if seed is None else seed,
            (),
            Ending.TURN_LIMIT,
            instructions=prompt.instructions(instructions),
            history=tuple(history),
            tools=flat_tools(prompt.tools if tools is None else tools),
        )

    def act(self, observation: Any, *more: Any) -> Decision:
        """Replies to an `Observation`, a string or an image. After several tool calls, give the result of each."""
        if (episode := self._episode) is None:
            raise UsageError("call reset() before act(), to begin an episode")
        try:
            seen = [one if isinstance(one, Observation) else Observation(one) for one in (observation, *more)]
        except TypeError as error:
            raise UsageError(f"act takes an Observation, a string or an image: {error}") from None
        if more and not (episode.turns and episode.turns[-1].reply.calls):
            raise UsageError("act takes one observation; join its parts, as in Observation(text, image)")
        answered = [replace(turn, results=tuple(map(Step, seen))) for turn in episode.turns[-1:]]
        episode = replace(episode, turns=(*episode.turns[:-1], *answered), last_observation=seen[-1])
        agent, prompt, seed = self._agent, self._prompt, derive_seed(episode.seed, len(episode.turns))
        messages, tools = agent.messages(episode), agent.tools(episode)
        try:
            request = Request(messages, agent.sampling, seed, agent.window is None, episode.seed, tools)
            reply, parsed, actions = run_blocking(
                agent.decide(self._model, request, prompt.actions_per_turn, prompt.separator, prompt.lenient)
            )
        except ContextFull as full:
            raise UsageError(f"the episode no longer fits: {full}; call reset()") from None
        self._episode = replace(episode, turns=(*episode.turns, Turn(seen[-1], reply)))
        screen = screen_size(episode.turns, seen[-1])
        return Decision(
            tuple(agent.to_screen(one, screen) for one in actions), reply.text, parsed.fields, parsed.well_formed
        )


def load_agent(
    source: str | Path, *, device: str = "auto", plans: int = 1, choose: Choice = "critic", **settings: Any
) -> TrainedAgent:
    """Loads a trained agent, which builds its prompts and reads its replies as it did in training.

    Args:
        source: A run, one of its checkpoints, or an export's folder or hub id.
        device: Where the model runs.
        plans: Replies to sample at each turn, of which one is played.
        choose: Play the one that the run's `critic` values most, or the actions that win a `vote`.
        **settings: Keys of a recipe's `agent` to change, such as `temperature=0`.

    Example:
        agent = worldloop.load_agent("runs/demo", temperature=0)
        agent.reset()
        print(agent.act(observation).actions)
    """
    for name in settings.keys() - AgentSettings.model_fields.keys():
        if meant := get_close_matches(name, ("device", "plans", "choose"), cutoff=0.7):
            raise UsageError(f'load_agent: unknown argument "{name}"; did you mean "{meant[0]}"?')
    named = validate(ModelSource, {"name": str(source), "device": device}, lambda _: "load_agent")
    stored = agent_file_of(run) if (run := run_of(named)) else _of_export(named.name)
    chosen = validate(AgentSettings, dict(stored.agent) | settings, lambda _: "load_agent")
    if fixed := settings.keys() & {"strategy", "representation"}:
        raise UsageError(f"{min(fixed)} is part of the prompt that the agent was trained with, and cannot change")
    check_planner(named, plans, choose, chosen.temperature)
    arguments = ModelSettings(name=named.name, template=stored.template)
    model = run_blocking(load_model(named, chosen.max_context, arguments))
    return TrainedAgent(model, chosen, stored.prompts, run_blocking(load_planner(named, model, plans, choose)))


def agent_file_of(run: RunFolder) -> AgentFile:
    """A run that has no such file has its environments opened."""

    async def from_environments() -> AgentFile:
        recipe = run.recipe()
        async with EnvPool(run.path) as pool:
            return await AgentFile.of(recipe, [await Tasks.open(spec, pool) for spec in recipe.env_specs()], pool)

    return AgentFile.inside(run.path) or run_blocking(from_environments())


def _of_export(name: str) -> AgentFile:
    folder = Path(name)
    if not folder.exists():
        from huggingface_hub import hf_hub_download

        try:
            folder = Path(hf_hub_download(name, NAME)).parent
        except Exception as error:  # The hub's client has many kinds of error.
            raise UsageError(
                f"there is no folder {name}, and the hub gave no {NAME} for that name ({type(error).__name__})"
            ) from None
    if not (found := AgentFile.inside(folder)):
        raise UsageError(f"{name} has no {NAME}; name a run, a checkpoint, or what `worldloop export` wrote")
    return found
