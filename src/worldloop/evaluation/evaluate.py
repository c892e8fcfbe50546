"""An evaluation, from names and options to scores and a report."""

import contextlib
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from worldloop.concurrency import run_interruptibly
from worldloop.envs.base import EnvSpec
from worldloop.envs.loading import same_env
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Split, Task, Tasks
from worldloop.episode import Episode
from worldloop.errors import EnvError, UsageError, suggest
from worldloop.evaluation.controls import control_figures, score_controls
from worldloop.evaluation.env_specs import TABLES, chosen_envs
from worldloop.evaluation.held_out import EpisodeCache, check_rows, play_held_out, repeated
from worldloop.model_loader import check_planner, load_planner, open_actor, open_statement_judge, run_of
from worldloop.models.api.cache import usage_in
from worldloop.models.api.model import ApiModel
from worldloop.objects import add_object, given
from worldloop.recipes.from_python import as_data, as_list, rewards_section, table_options
from worldloop.recipes.rewards import RewardJudgeSettings, RewardSettings
from worldloop.recipes.schema import AgentSettings, MemorySettings, ModelSettings, Recipe
from worldloop.recipes.sources import ModelSource, source_of
from worldloop.recipes.validation import validate
from worldloop.rewards.compose import Rewards
from worldloop.rollout.agent import Agent
from worldloop.rollout.plans import Choice
from worldloop.rollout.play import Actor
from worldloop.rollout.scores import Scores, by_env, over_samples, score, with_custom_parts
from worldloop.rollout.scripted import SCRIPTED, Scripted
from worldloop.runs.agent_file import exported_settings
from worldloop.runs.files import encode, write_text
from worldloop.runs.folder import RunFolder
from worldloop.runs.notebook import progress_shown, scores_html
from worldloop.runs.report import write_report
from worldloop.runs.result_cache import identity
from worldloop.runs.watcher import Watcher

log = logging.getLogger(__name__)

_DEFAULT_EPISODES = 100
_STORED_EPISODES = 200


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Args:
        held_out: False where an environment has no `task_key()`, so that these tasks may have been trained on.
        scores: `success_rate`, `mean_reward` and others, with their 95% intervals.
        episodes: All that were rolled out.
        usage: Each API model's requests and tokens.
        by_env: With several environments, each one's own evaluation.
        controls: The scores of the best `constant` answer or fixed policy, and of the model with `blank_images`,
            `shuffled_frames` or `muted_audio`.
        plans: With several plans at each turn, their `count` and how to `choose` one.
    """

    env: str
    model: str
    split: Split
    held_out: bool
    scores: Scores
    episodes: Sequence[Episode]
    usage: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    by_env: Mapping[str, "Evaluation"] = field(default_factory=dict)
    controls: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    plans: Mapping[str, int | str] = field(default_factory=dict)

    def summary(self) -> dict[str, Any]:
        subject: dict[str, Any] = {"env": self.env, "model": self.model, "split": self.split, "held_out": self.held_out}
        parts = {label: {"held_out": part.held_out, **asdict(part.scores)} for label, part in self.by_env.items()}
        subject |= {"plans": self.plans} if self.plans else {}
        figures = asdict(self.scores) | control_figures(self.controls)
        return subject | figures | {"usage": self.usage} | ({"by_env": parts} if parts else {})

    def _repr_html_(self) -> str:
        rows = [(label, asdict(part.scores)) for label, part in (*self.by_env.items(), (self.env, self))]
        rows += [(f"control, {name.replace('_', ' ')}", row) for name, row in self.controls.items()]
        warning = "" if self.held_out else " They may have been trained on."
        return scores_html(f"{self.model} on {self.split} tasks.{warning}", rows, next(iter(self.episodes), None))


def evaluate(
    env: Any,
    model: Any,
    *,
    base_url: str | None = None,
    api: Mapping[str, Any] | None = None,
    served: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    samples: int = 1,
    split: Split = "test",
    options: Mapping[str, Any] | None = None,
    max_turns: int | None = None,
    actions_per_turn: int | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    agent: Mapping[str, Any] | None = None,
    judge: Mapping[str, Any] | None = None,
    device: str = "auto",
    processor: Any = None,
    template: Mapping[str, Any] | None = None,
    controls: bool | None = None,
    out: str | Path | None = None,
    watcher: Watcher | None = None,
    rewards: Any = None,
    plans: int = 1,
    choose: Choice = "critic",
) -> Evaluation:
    """Scores a model on held-out tasks. A run brings its own settings, which these arguments override.

    Args:
        env: A name, `suite`, an `Env` class, a function that makes an `Env`, a `datasets.Dataset`, or a list of them.
        model: A hub id, a folder, a run or its checkpoint, a loaded model, an API model's name, `expert` or `random`.
        base_url: The OpenAI-compatible server of an API model.
        api: An API model's settings, such as `token_budget`. `served` is another name for it.
        episodes: The number of tasks.
        samples: Rollouts of each task. With several, the measures gain pass@k and the majority vote.
        split: `test`, `validation` or `train`.
        options: The environments' options. `max_turns`, `actions_per_turn`, `workers` and `timeout` are as in `envs`.
        agent: Keys of a recipe's `agent`.
        judge: Keys of a recipe's `rewards.judge`.
        device: Where a local model runs. `processor` and `template` add to its keys of those names. For a loaded
            model, `processor` is its processor or tokenizer.
        controls: Also score the best constant answer and blanked images. By default, unless an API model is used.
        out: A folder for the scores, the episodes and a report. An interrupted evaluation resumes from it.
        watcher: Is told of the progress.
        rewards: Custom rewards, as for `train`, in place of the run's own.
        plans: Replies to sample at each turn, of which one is played.
        choose: Play the one that the run's `critic` values most, or the actions that win a `vote`.

    Example:
        print(worldloop.evaluate("frozenlake", "runs/demo", episodes=100).scores.success_rate)
    """
    for name, count in {"episodes": 1 if episodes is None else episodes, "samples": samples}.items():
        if not isinstance(count, int) or count < 1:
            raise UsageError(f"{name} must be a whole number of 1 or more, not {count!r}")
    if split not in get_args(Split):
        raise UsageError(f'unknown split "{split}"; {suggest(split, get_args(Split))}')
    objects: dict[str, Any] = {}
    if not isinstance(model, str | os.PathLike):
        from worldloop.models.given import GivenModel  # It imports torch.

        model, processor = add_object(objects, GivenModel.checked(model, processor), type(model).__name__), None
    elif not isinstance(processor, Mapping | None):
        raise UsageError("a loaded processor goes with a loaded model; for a model's name, give its arguments")
    custom = None if rewards is None else as_data(rewards_section(rewards), objects)
    source = source_of(str(model), base_url, {"device": device, **(served or {}), **(api or {})})
    if (processor or template) and (base_url or source.name in SCRIPTED):
        fix = "for an API model, try --api 'extra_body={chat_template_kwargs: {enable_thinking: false}}'"
        raise UsageError(f"processor and template are settings of a model that worldloop loads; {fix}")
    arguments = {"name": source.name, "processor": dict(processor or {}), "template": dict(template or {})}
    run = run_of(source)
    recipe = run.recipe() if run else None
    limits = {"max_turns": max_turns, "actions_per_turn": actions_per_turn, "workers": workers, "timeout": timeout}
    settings = {**(dict(recipe.agent) if recipe else exported_settings(source.name)), **(agent or {})}
    envs, options = as_data({"envs": as_list(env)}, objects)["envs"], as_data(options or {}, objects)
    has_own_data = TABLES.intersection(options) or any(isinstance(one, dict) for one in envs)
    for table in (one for one in envs if isinstance(one, dict) and one.get("name") == "dataset"):
        table["options"] = table_options(table.get("options", {}), bool(custom), settings.get("strategy"))
    job = _Job(
        source,
        chosen_envs(envs, options, limits, recipe),
        split,
        episodes or (recipe.evaluation.episodes if recipe and not has_own_data else None),
        samples,
        validate(AgentSettings, settings, lambda _: "agent"),
        validate(RewardJudgeSettings, dict(judge), lambda _: "the judge") if judge else None,
        (recipe.memory if recipe else MemorySettings()).concurrency,
        Watcher(),
        validate(ModelSettings, arguments, lambda _: "the model"),
        controls,
        recipe,
        run.tables() if run and not has_own_data else {},
        validate(RewardSettings, custom, lambda _: "rewards") if custom else None,
        plans,
        choose,
    )
    check_planner(source, plans, choose, job.settings.temperature)
    if samples > 1 and job.settings.temperature == 0:
        raise UsageError("at temperature 0 all samples are the same; raise it with --agent temperature=0.7")
    folder = RunFolder(Path(out)) if out else None
    with given(objects), progress_shown(watcher) as shown, folder.claim("eval") if folder else contextlib.nullcontext():
        job = replace(job, watcher=shown)
        if folder:
            job.check_not_replacing(folder)
        # An object may have changed since the last try, and its name would not show that.
        finished = EpisodeCache(folder.finished_file if folder and not objects else None, job.settings.representation)
        result = run_interruptibly(job.run(run.path if run else None, folder.path if folder else None, finished))
        if folder:
            _save(result, folder, job.settings)
        if not result.scores.errors:  # or else the same command tries the failed episodes again
            finished.clear()
    return result


@dataclass(frozen=True)
class _Job:
    source: ModelSource
    specs: Sequence[EnvSpec]
    split: Split
    count: int | None
    samples: int
    settings: AgentSettings
    judge: RewardJudgeSettings | None
    concurrency: int
    watcher: Watcher
    arguments: ModelSettings
    controls: bool | None
    recipe: Recipe | None
    tables: Mapping[str, str]  # The digests that the run's tables had.
    rewards: RewardSettings | None
    plans: int
    choose: Choice

    def check_not_replacing(self, folder: RunFolder) -> None:
        subject = [self.source.name, ", ".join(spec.label for spec in self.specs), self.split]
        if (summary := folder.summary()) and (held := [summary[key] for key in ("model", "env", "split")]) != subject:
            raise UsageError("{} holds the scores of {} on {} ({}); choose another --out".format(folder.path, *held))
        if summary and summary.get("plans", {}) != self.planning:
            raise UsageError(f"{folder.path} holds scores with other plans; choose another --out")

    @property
    def planning(self) -> dict[str, int | str]:
        return {"count": self.plans, "choose": self.choose} if self.plans > 1 else {}

    async def run(self, trained: Path | None, own: Path | None, finished: EpisodeCache) -> Evaluation:
        parts, agents, rewards, scored = {}, {}, {}, list[Task]()
        async with EnvPool(trained or own) as pool:
            mix = [await Tasks.open(spec, pool) for spec in self.specs]
            for tasks in mix:
                if self.tables.get(tasks.spec.label, tasks.content_digest) != tasks.content_digest:
                    log.warning("the table of %s has changed since the run, so scores may differ", tasks.spec.label)
                if tasks.is_program and self.plans > 1:
                    raise UsageError("a program reads the model's replies itself, so it has no plans; leave plans out")
            async with (
                open_actor(self.source, own, self.settings.max_context, self.arguments) as actor,
                open_statement_judge(self.judge, own) as judge,
            ):
                planner = await load_planner(self.source, actor, self.plans, self.choose)
                for tasks in mix:
                    settings = self._settings_for(tasks)
                    agent = replace(Agent.from_settings(settings), judge=judge, planner=planner).on(actor)
                    agents[tasks.spec] = agent
                    actors = [identity(one) for one in (self.source, self.judge) if one]
                    cached = finished.of(tasks.spec, self.split, actors, settings.model_dump(), *self._given())
                    scored += (distinct := await tasks.first(self.split, self._count_for(tasks)))
                    chosen, rewards[tasks.spec] = repeated(distinct, self.samples), self._custom_rewards(tasks.spec)
                    if policy := getattr(actor, "policy", None):
                        await check_rows(tasks, agent, pool, policy, [task.seed for task in distinct])
                    # A cached episode has lost the tokens and the columns that a custom reward may read.
                    cached = None if rewards[tasks.spec] else cached
                    played = await play_held_out(
                        actor, chosen, self.split, agent, pool, self.concurrency, self.watcher, cached
                    )
                    played = await _with_rewards(played, rewards[tasks.spec])
                    count = sum(bool(one.reference and not one.reference.checked) for one in played)
                    if count and not rewards[tasks.spec]:
                        log.warning("%d of %d episodes have no answer to check, and no score", count, len(played))
                    parts[tasks.spec.label] = self._result(tasks.spec.label, tasks.held_out, played)
                controls = await self._score_controls(actor, scored, agents, rewards, pool, own)
                usage = {self.source.name: asdict(actor.usage)} if isinstance(actor, ApiModel) else {}
        episodes = [episode for part in parts.values() for episode in part.episodes]
        whole = self._result(", ".join(parts), all(tasks.held_out for tasks in mix), episodes)
        if whole.scores.errors == whole.scores.episodes:
            raise EnvError(f"{whole.scores.first_error}\n{len(episodes)} of {len(episodes)} episodes failed.")
        each = parts if len(parts) > 1 else {}
        return replace(whole, usage=usage | usage_in(own), by_env=each, controls=controls, plans=self.planning)

    def _custom_rewards(self, spec: EnvSpec) -> Rewards | None:
        """Those that were asked for, or else the run's own reward functions, for an environment that the run had."""
        if self.rewards:
            return Rewards(RewardSettings(own=self.rewards.own), training=False)
        known = [*self.recipe.env_specs(), *self.recipe.test_specs()] if self.recipe else []
        if not (self.recipe and self.recipe.rewards.own and any(same_env(one.name, spec.name) for one in known)):
            return None
        try:
            return Rewards(RewardSettings(own=self.recipe.rewards.own), training=False)
        except UsageError as error:
            log.warning("the run's custom rewards are left out: %s", error)
            return None

    def _given(self) -> list[Any]:
        """The model's arguments that replies depend on. Those that are absent leave a kept episode's key as it was."""
        own = {"processor": self.arguments.processor, "template": self.arguments.template, "plans": self.planning}
        return [{name: arguments} for name, arguments in own.items() if arguments]

    async def _score_controls(
        self,
        actor: Actor,
        tasks: Sequence[Task],
        agents: Mapping[EnvSpec, Agent],
        rewards: Mapping[EnvSpec, Rewards | None],
        pool: EnvPool,
        own: Path | None,
    ) -> dict[str, dict[str, Any]]:
        is_free = not isinstance(actor, ApiModel | Scripted) and not usage_in(own)
        if not (is_free and not (self.judge and self.judge.base_url) if self.controls is None else self.controls):
            return {}

        async def play_ablated(chosen: Sequence[Task], ablation: str) -> list[Episode]:
            played = []
            for spec, own_tasks in itertools.groupby(chosen, lambda task: task.env):
                agent, concurrency = replace(agents[spec], ablation=ablation), self.concurrency
                blanked = await play_held_out(actor, [*own_tasks], self.split, agent, pool, concurrency, self.watcher)
                played += await add_custom_rewards(spec, blanked)
            return played

        async def add_custom_rewards(spec: EnvSpec, episodes: list[Episode]) -> list[Episode]:
            return await _with_rewards(episodes, rewards[spec])

        return await score_controls(
            tasks, agents[tasks[0].env], pool, self.concurrency, play_ablated, add_custom_rewards
        )

    def _count_for(self, tasks: Tasks) -> int:
        """A benchmark's score is that of all its questions."""
        size = tasks.size(self.split) if tasks.asks_questions or tasks.is_program else None
        if size and self.count and self.count < size:
            log.info("scoring %d of the %d %s tasks; --episodes %d scores all", self.count, size, self.split, size)
        return self.count or size or _DEFAULT_EPISODES

    def _settings_for(self, tasks: Tasks) -> AgentSettings:
        """The environment's own suggestions, where neither a run nor the user has a setting."""
        suggested = {"max_tokens": tasks.reply_tokens, "strategy": "free_think" if tasks.asks_questions else None}
        given = self.settings.model_fields_set
        return self.settings.model_copy(update={k: v for k, v in suggested.items() if v and k not in given})

    def _result(self, label: str, held_out: bool, episodes: Sequence[Episode]) -> Evaluation:
        scores = score(episodes)
        if self.samples > 1 and scores.success_rate is not None:
            scores = replace(scores, measures={**scores.measures, **over_samples(episodes, self.samples)})
        return Evaluation(label, self.source.name, self.split, held_out and self.split != "train", scores, episodes)


async def _with_rewards(episodes: list[Episode], rewards: Rewards | None) -> list[Episode]:
    return list(map(with_custom_parts, episodes, await rewards.compute_rewards(episodes))) if rewards else episodes


def _save(result: Evaluation, folder: RunFolder, settings: AgentSettings) -> None:
    envs = by_env(result.episodes).values()
    stored = [episode for own in envs for episode in own[: max(_STORED_EPISODES // len(envs), 1)]]
    folder.episodes.drop_after(-1)
    folder.episodes.save(0, result.split, stored, settings.representation)
    write_text(folder.summary_file, encode(result.summary(), indent=2))
    write_report([folder], folder.report_file)
