"""The `simulator` environment, in which a world model predicts what each action leads to."""

import inspect
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

from worldloop.envs.base import Env
from worldloop.envs.tools.calls import Refused, ToolCall, error_text, read_tool_call, words_in
from worldloop.envs.tools.faults import Faults, Schedule, with_next_page
from worldloop.episode import Observation, Step, derive_seed
from worldloop.errors import ContextFull, ModelError, UsageError
from worldloop.model_loader import open_model, run_of
from worldloop.models.base import Model, Request, Sampling
from worldloop.plugins import import_named
from worldloop.reasoning.strategies import read_prediction
from worldloop.reasoning.tool_calls import RESPOND, flat_tools, from_action
from worldloop.recipes.sources import ModelSource
from worldloop.recipes.validation import validate
from worldloop.runs.folder import RunFolder
from worldloop.worldmodel.domains import DOMAINS, as_json
from worldloop.worldmodel.grounding import LoggedTurns
from worldloop.worldmodel.initial_states import Start, Starts, open_starts
from worldloop.worldmodel.judge import Judge, open_judge
from worldloop.worldmodel.prompting import ask, read_outcome
from worldloop.worldmodel.settings import SimulatorSettings, Style
from worldloop.worldmodel.trajectory import Transition

log = logging.getLogger(__name__)

REPLAY = "replay"
GROUNDING_TOKENS = 2000
UNKNOWN_CALL = "the logs have no answer to this call that still holds, and `replay` predicts nothing"


@dataclass(frozen=True)
class SimulatedWorld:
    """What all the simulated episodes of one world model share."""

    settings: SimulatorSettings
    starts: Starts
    model: Model | None
    style: Style
    rule: Callable[..., Any] | None
    judge: Judge | None
    logs: LoggedTurns | None = None
    _warned: set[str] = field(default_factory=set)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


@asynccontextmanager
async def open_world(
    settings: SimulatorSettings, folder: Path | None, *, needs_reward: bool = False
) -> AsyncIterator[SimulatedWorld]:
    """Opens the world model, its tasks, and its rule or judge. `folder` is that of the run, if there is one."""
    if not (source := settings.model):
        if folder is None or not RunFolder(folder).world_model.exists():
            raise UsageError("it needs a world model; give it the option model=NAME, or the recipe a `world_model`")
        source = ModelSource(name=str(RunFolder(folder).world_model))
    style, logged = settings.style or trained_style(source, GROUNDING_TOKENS), settings.logs or settings.data
    style = style if settings.grounding is None else style.model_copy(update={"grounding": settings.grounding})
    if is_replay(source) and not (logged and settings.replay):
        raise UsageError("the world model replay repeats logged results; give it the option data=FILE, or logs=FILE")
    if is_replay(source) and (settings.faults or settings.instruction or settings.turn_instructions):
        raise UsageError("the world model replay cannot follow an instruction or show a fault; name a model")
    if needs_reward and not (style.outcomes or settings.rule or settings.judge):
        raise UsageError(
            "nothing would reward the agent; give the simulator a rule or a rubric, "
            "or a world model that was trained with outcomes"
        )
    rule = import_named(settings.rule, "function", inspect.isfunction) if settings.rule else None
    async with (
        open_starts(settings) as starts,
        nullcontext() if is_replay(source) else open_model(source, folder) as model,
        open_judge(settings.judge, folder) as judge,
    ):
        uses_logs = logged and (settings.replay or style.grounding)
        logs = LoggedTurns.of_file(Path(str(logged)).expanduser(), settings.read_only) if uses_logs else None
        yield SimulatedWorld(settings, starts, model, style, rule, judge, logs)


def is_replay(source: ModelSource) -> bool:
    return source.name == REPLAY and not source.base_url and not Path(REPLAY).is_dir()


def trained_style(source: ModelSource, grounding: int = 0) -> Style:
    """Returns the prompt style that a world model's run was trained with. Any other model gets `grounding`."""
    options = trained_options(source) if run_of(source) else {"grounding": grounding}
    return Style(**{key: options[key] for key in Style.model_fields if key in options})  # type: ignore[arg-type]


def trained_options(source: ModelSource) -> dict[str, object]:
    """Returns the options of the `next_observation` environment that a run was trained on."""
    recipe = run.recipe() if (run := run_of(source)) else None
    envs = [*recipe.envs, *(env for stage in recipe.stages for env in stage.envs)] if recipe else []
    return next((env.options for env in envs if env.name == "next_observation"), {})


class Simulation:
    """One episode inside a world model. `instruction` replaces that of the settings, for this episode alone."""

    def __init__(self, world: SimulatedWorld, start: Start, seed: int, instruction: str = "") -> None:
        self.world, self.start, self._seed = world, start, seed
        settings, first = world.settings, start.trajectory
        self._schedule = Schedule(Faults.read(settings.faults), seed)
        tools = flat_tools(first.tools)
        self.trajectory = replace(
            first,
            instruction=instruction or settings.instruction or first.instruction,
            tools=tools if settings.faults is None else tuple(with_next_page(tools)),
        )

    async def play(self, action: str, instruction: str = "") -> Transition:
        """Predicts and adds the next turn. After `ContextFull` or `ModelError`, the episode is unchanged."""
        return self.add(await self._outcome(action, instruction))

    def add(self, turn: Transition) -> Transition:
        self.trajectory = replace(self.trajectory, turns=(*self.trajectory.turns, turn))
        return turn

    async def _outcome(self, action: str, instruction: str) -> Transition:
        settings, trajectory = self.world.settings, self.trajectory
        if settings.listed_actions_only:
            listed = {known.casefold(): known for known in self.start.actions}
            if action.casefold() not in listed:
                seen = trajectory.turns[-1].observation if trajectory.turns else trajectory.task
                return Transition(action, seen, reward=0.0, status="invalid")
            action = listed[action.casefold()]
        try:
            call = self._call_in(action)
        except Refused as refusal:
            return Transition(action, error_text(refusal), reward=0.0, status="invalid")
        fault = self._schedule.faults.instruction(self._schedule.fault_for(call)) if call else ""
        own = {int(turn): words for turn, words in settings.turn_instructions.items()}.get(len(trajectory.turns) + 1)
        told = " ".join(" ".join(filter(None, [fault, own, instruction])).split())
        formatted = DOMAINS[trajectory.domain].format_action(call.action if call else action)
        model, logs, is_instructed = self.world.model, self.world.logs, bool(told or trajectory.instruction)
        if logs and settings.replay and not is_instructed and (logged := logs.replay(trajectory, formatted)):
            return replace(logged, source="replayed")
        if model is None:
            if is_instructed:
                raise ModelError("the world model replay cannot follow an instruction or show a fault; name a model")
            return Transition(formatted, error_text(UNKNOWN_CALL), reward=0.0, source="unknown")
        return await self._predict(model, Transition(formatted, "", instruction=told, source="predicted"))

    def _call_in(self, action: str) -> ToolCall | None:
        """Returns the action's tool call. One that breaks its schema is refused, so that nonsense cannot win."""
        tools, domain = self.trajectory.tools, self.trajectory.domain
        if not tools or domain in ("terminal", "text") or DOMAINS[domain].is_own(action):
            return None
        is_call = self.start.strategy == "tool_call" or domain != "swe" or from_action(action).name
        return read_tool_call(action, tools) if is_call else None

    async def _predict(self, model: Model, asked: Transition) -> Transition:
        world, turns = self.world, self.trajectory.turns
        question = ask(replace(self.trajectory, turns=(*turns, asked)), len(turns), world.style, logs=world.logs)
        sampling = Sampling(world.settings.max_tokens, world.settings.temperature)
        reply = await model.generate(Request(question.messages, sampling, derive_seed(self._seed, len(turns))))
        if reply.cut:
            raise ModelError(
                f"the world model's prediction was truncated at {sampling.max_tokens} tokens; raise max_tokens"
            )
        prediction = question.rebuilt(read_prediction(reply.whole)[1])
        turn = read_outcome(asked.action, prediction) if world.style.outcomes else Transition(asked.action, prediction)
        if turn is None:
            raise ModelError(f"the world model's prediction has no outcome: {prediction[-80:]!r}")
        return replace(turn, instruction=asked.instruction, source=asked.source)


Keep = Callable[[Simulation | None], None]
"""Is given each session of a server once it has ended."""


class Simulator(Env):
    """Play inside a world model, which says what each action leads to."""

    blocking = False

    @classmethod
    @asynccontextmanager
    async def prepare(cls, options: Mapping[str, Any], folder: Path | None) -> AsyncIterator[Callable[[], "Simulator"]]:
        settings = validate(SimulatorSettings, dict(options), lambda _: "options")
        async with open_world(settings, folder, needs_reward=True) as world:
            yield lambda: cls(world)

    def __init__(self, world: SimulatedWorld) -> None:
        self.world, self.settings, self.rule, self.judge = world, world.settings, world.rule, world.judge

    async def reset(self, seed: int, instruction: str = "") -> Observation:
        start = await self.world.starts.start(seed)
        self.simulation = Simulation(self.world, start, seed, instruction)
        first = self.simulation.trajectory
        if self.judge and not (first.rubric or self.settings.rubric):
            raise UsageError(f"the task {first.id} has no rubric for the judge; give the simulator the option rubric")
        self.instructions, self.tools, self.domain = first.instructions, first.tools, first.domain
        self.actions, self.separator, self.actions_per_turn = start.actions, start.separator, start.actions_per_turn
        self.max_turns = self.settings.max_steps or start.max_turns
        self.strategy, self.reference = start.strategy, start.reference
        return Observation(first.task)

    async def step(self, action: str, instruction: str = "") -> Step:
        simulation, formatted = self.simulation, DOMAINS[self.domain].format_action(action)
        finishing, measures = finishes(formatted) or DOMAINS[self.domain].ends(formatted), {}
        try:
            unasked = finishing and not self.world.style.outcomes
            turn = simulation.add(Transition(formatted, "")) if unasked else await simulation.play(action, instruction)
        except ContextFull:
            turn, finishing, measures = simulation.add(Transition(formatted, "")), True, {"outgrew_world_model": 1.0}
        # A rubric is applied at the last step, so the simulator has to know which that is.
        last = len(simulation.trajectory.turns) == (self.settings.max_steps or (self.max_turns if self.judge else None))
        over = finishing or last or turn.status in ("ended", "solved")
        step = Step(Observation(turn.observation), terminated=over, valid=turn.status != "invalid", measures=measures)
        step = replace(step, instruction=turn.instruction, info={"source": turn.source} if turn.source else {})
        if turn.source == "unknown":
            self.world.warn_once("the logs do not answer some calls, which get an error; see the measure replayed")
        if turn.source and self.world.logs:
            step = replace(step, measures={**measures, "replayed": float(turn.source == "replayed")})
        if not (self.rule or self.judge):
            return replace(step, reward=turn.reward or 0.0, success=turn.status == "solved")
        reward = await self._final_reward(over)
        return step if reward is None else replace(step, reward=reward, terminated=True, success=reward >= 1)

    async def _final_reward(self, over: bool) -> float | None:
        trajectory = self.simulation.trajectory
        if not self.rule:
            rubric = trajectory.rubric or self.settings.rubric or ""
            return await self.judge.fraction_met(rubric, trajectory) if self.judge and over else None
        wants_reference = "reference" in inspect.signature(self.rule).parameters
        if self.rule.__module__ == "worldloop.worldmodel.rules" and not self.settings.env:
            raise UsageError(f"the rule {self.settings.rule} needs its environment's checks; give the simulator env")
        reward = self.rule(trajectory, reference=self.reference) if wants_reference else self.rule(trajectory)
        if isinstance(reward, bool) or not isinstance(reward, Real | None):
            raise UsageError(f"the rule {self.settings.rule} must return a reward, or None to go on, not {reward!r}")
        return None if reward is None else float(reward)

    def initial_state(self) -> str:
        return self.simulation.trajectory.initial_state

    def task_key(self) -> str | None:
        return self.simulation.start.key

    def splits(self) -> Mapping[str, Sequence[int]] | None:
        return self.world.starts.splits


def finishes(action: str) -> bool:
    """Whether the action ends the episode: the terminal's empty list, or a tool agent's final answer."""
    parsed = as_json(action)
    named = isinstance(parsed, dict) and parsed.get("name") in ("finish", RESPOND)
    return parsed == [] or named or words_in(action) is not None
