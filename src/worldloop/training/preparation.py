"""What comes before the first step: a recording, checks that the recipe fits its environments, and the model."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace

from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Tasks, draw
from worldloop.episode import Episode, Observation, State
from worldloop.errors import EnvError, UsageError
from worldloop.models.loading import load_network
from worldloop.models.nano import build_nano
from worldloop.models.network import Network
from worldloop.reasoning.calls import written
from worldloop.reasoning.words import Words
from worldloop.recipes.schema import NANO, Recipe, RecordSettings, RewardSettings, Stage
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.rollout.scripted import Scripted
from worldloop.runs.files import atomically, encode, read_record, remove, write_text
from worldloop.runs.folder import RunFolder
from worldloop.runs.watcher import Watcher
from worldloop.worldmodel.recording import record_into
from worldloop.worldmodel.task import Replay

log = logging.getLogger(__name__)

_CORPUS_EPISODES = 200


async def ensure_recording(settings: RecordSettings, seed: int, run: RunFolder, watcher: Watcher) -> None:
    """Once a run has a checkpoint, it keeps the recording that it has learned from."""
    made_with = {"seed": seed, "settings": settings.model_dump(mode="json")}
    recorded = run.recording.exists() and run.recording_record.exists()
    if recorded and (run.checkpoints() or made_with.items() <= read_record(run.recording_record).items()):
        return
    remove(run.recording_record)
    recording = await record_into(settings, run.recording, run.path, seed, watcher)
    log.info("recorded %d trajectories, with %d turns", recording.trajectories, recording.turns)
    if recording.errors:
        log.warning("%d episodes failed, and are not recorded: %s", recording.errors, recording.first_error)
    write_text(run.recording_record, encode(asdict(recording) | made_with, indent=2))


async def stage_mix(stage: Stage, mix: Sequence[Tasks], pool: EnvPool) -> Sequence[Tasks]:
    """A `cpt` stage replays the trajectories that the others ask single turns of."""
    if stage.kind != "cpt":
        return mix
    return [await Tasks.open(replace(tasks.spec, name=f"{Replay.__module__}:Replay"), pool) for tasks in mix]


async def check_fit(recipe: Recipe, agent: Agent, tasks: Tasks, pool: EnvPool) -> None:
    """Refuses a recipe that asks an environment for something that it does not have."""
    label = tasks.spec.label
    if not tasks.held_out:
        log.warning("%s has no task_key() or splits(), so its scores are not held out", label)
    shares = [
        stage.expert_share for stage in recipe.stages if stage.kind == "sft" and stage.steps and not stage.teacher
    ]
    (task,) = await draw([tasks], recipe.seed, 0, 1, 1)
    async with pool.borrow(tasks.spec) as handle:
        await handle.reset(task.seed)
        agent, state = agent.required_to_use(handle.env.strategy), await handle.state()
        agent.instructions(handle, state)
        _check_rewards(recipe.rewards, label, state, handle.env.shaped)
        if state is None and shares and agent.makes_statements:
            raise UsageError(
                f"an sft stage writes true statements for {recipe.agent.strategy}, and {label} has no state(); "
                "define it, or set agent.strategy to free_think or no_think"
            )
        if any(share > 0 for share in shares) and await handle.expert() is None:
            raise UsageError(
                f"an sft stage needs an expert, and {label} has no expert(); set expert_share=0, or define it"
            )
        if any(share < 1 for share in shares) and not handle.env.actions:
            raise UsageError(f"random turns need a list to choose from, and {label} has no `actions`; define them")


def _check_rewards(rewards: RewardSettings, label: str, state: State | None, shaped: bool) -> None:
    pays_statements = rewards.state or rewards.prediction
    if shaped:
        if pays_statements or rewards.format:
            log.warning("%s pays for format and reasoning itself, so of the recipe's rewards it gets only task", label)
    elif pays_statements and state is None:
        raise UsageError(
            f"the WorldModeling Reward needs the true state, and {label} has no state(); "
            "define it, or set rewards.state and rewards.prediction to 0"
        )
    elif pays_statements and isinstance(state, Words) and rewards.judge is None:
        raise UsageError(
            f"{label} gives its state in words, which no rule can score; "
            "name a model in rewards.judge, or set rewards.state and rewards.prediction to 0"
        )


async def prepare_network(recipe: Recipe, agent: Agent, mix: Sequence[Tasks], pool: EnvPool, run: RunFolder) -> Network:
    """The model as it was before the first step."""
    folder = run.initial_model if recipe.model.name == NANO else None
    if folder and not run.checkpoints():
        episodes = [episode for tasks in mix for episode in await _sample_play(agent, tasks, pool)]
        corpus = [content for episode in episodes for content in _contents(episode)]
        with atomically(folder) as partial:
            build_nano(partial, corpus, recipe.model.nano, recipe.seed)
    max_context = recipe.agent.max_context
    return await load_network(recipe.model, recipe.memory, folder=folder, seed=recipe.seed, max_context=max_context)


async def _sample_play(agent: Agent, tasks: Tasks, pool: EnvPool) -> list[Episode]:
    """Training episodes for nano's vocabulary, from whichever scripted players the environment allows."""
    drawn = await draw([tasks], 0, 0, _CORPUS_EPISODES, 1)
    episodes = await play(Scripted(0.5), drawn, agent, pool, concurrency=32)
    if not any(episode.instructions for episode in episodes):
        raise EnvError(episodes[0].error)
    return episodes


def _contents(episode: Episode) -> list[Observation]:
    texts = [episode.instructions, *map(json.dumps, episode.tools), *(written(turn.reply) for turn in episode.turns)]
    seen = [
        *(message.content for message in episode.history),
        *(turn.observation for turn in episode.turns),
        episode.last_observation,
    ]
    return [*map(Observation, texts), *filter(None, seen)]
