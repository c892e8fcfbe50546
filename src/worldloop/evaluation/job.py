"""An evaluation, from names and options to scores and a report."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from worldloop.envs.handle import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Split, Tasks
from worldloop.episode import Episode
from worldloop.errors import EnvError, UsageError, suggest
from worldloop.evaluation.choices import chosen_envs
from worldloop.evaluation.held_out import play_held_out
from worldloop.evaluation.resuming import Finished
from worldloop.models.ledger import usage_in
from worldloop.models.served import ServedModel
from worldloop.players import open_player, open_statement_judge, run_of
from worldloop.recipes.schema import AgentSettings, MemorySettings, StatementJudgeSettings
from worldloop.recipes.sources import ModelSource, source_of
from worldloop.recipes.validation import validate
from worldloop.rollout.agent import Agent
from worldloop.rollout.scores import Scores, by_env, score
from worldloop.runs.files import encode, write_text
from worldloop.runs.folder import RunFolder
from worldloop.runs.interrupts import run_interruptibly
from worldloop.runs.kept import identity
from worldloop.runs.report import write_report
from worldloop.runs.watcher import Watcher

_DEFAULT_EPISODES = 100
_STORED_EPISODES = 200


@dataclass(frozen=True)
class Evaluation:
    """`held_out` is false where an environment has no `task_key()`, so that these tasks may have been trained on.

    `usage` has each served model's requests and tokens. With several environments, `by_env` has each one's own.
    """

    env: str
    model: str
    split: Split
    held_out: bool
    scores: Scores
    episodes: Sequence[Episode]
    usage: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    by_env: Mapping[str, "Evaluation"] = field(default_factory=dict)

    def summary(self) -> dict[str, Any]:
        subject = {"env": self.env, "model": self.model, "split": self.split, "held_out": self.held_out}
        parts = {label: {"held_out": part.held_out, **asdict(part.scores)} for label, part in self.by_env.items()}
        return subject | asdict(self.scores) | {"usage": self.usage} | ({"by_env": parts} if parts else {})


def evaluate(
    env: str | Sequence[str],
    model: str | Path,
    *,
    base_url: str | None = None,
    served: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    split: Split = "test",
    options: Mapping[str, Any] | None = None,
    max_turns: int | None = None,
    actions_per_turn: int | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    agent: Mapping[str, Any] | None = None,
    judge: Mapping[str, Any] | None = None,
    device: str = "auto",
    out: str | Path | None = None,
    watcher: Watcher | None = None,
) -> Evaluation:
    """Scores a hub id, a model's folder, a run or its checkpoint, `expert` or `random`, on environments or `suite`.

    A run brings its own settings. `options` (the environments') and `agent` (a recipe's section) override them.
    With `base_url`, `model` is the name that the server knows, and `served` has settings such as `token_budget`.
    `judge` is a recipe's `rewards.judge`. With `out`, an evaluation that was cut short goes on from where it was.
    """
    if episodes is not None and (not isinstance(episodes, int) or episodes < 1):
        raise UsageError(f"episodes must be a whole number of 1 or more, not {episodes!r}")
    if split not in get_args(Split):
        raise UsageError(f'unknown split "{split}"; {suggest(split, get_args(Split))}')
    source = source_of(str(model), base_url, {"device": device, **(served or {})})
    run = run_of(source)
    recipe = run.recipe() if run else None
    limits = {"max_turns": max_turns, "actions_per_turn": actions_per_turn, "workers": workers, "timeout": timeout}
    job = _Job(
        source,
        chosen_envs(env, options or {}, limits, recipe),
        split,
        episodes or (recipe.evaluation.episodes if recipe else _DEFAULT_EPISODES),
        validate(AgentSettings, {**dict(recipe.agent if recipe else {}), **(agent or {})}, lambda _: "agent"),
        validate(StatementJudgeSettings, dict(judge), lambda _: "the judge") if judge else None,
        (recipe.memory if recipe else MemorySettings()).concurrency,
        watcher or Watcher(),
    )
    folder = RunFolder(Path(out)) if out else None
    with folder.claim("eval") if folder else contextlib.nullcontext():
        if folder:
            job.check_not_replacing(folder)
        finished = Finished(folder.finished_file if folder else None, job.settings.representation)
        result = run_interruptibly(job.run(run.path if run else None, folder.path if folder else None, finished))
        if folder:
            _save(result, folder, job.settings)
        if not result.scores.errors:  # or else the same command tries the failed episodes again
            finished.forget()
    return result


@dataclass(frozen=True)
class _Job:
    source: ModelSource
    specs: Sequence[EnvSpec]
    split: Split
    count: int
    settings: AgentSettings
    judge: StatementJudgeSettings | None
    concurrency: int
    watcher: Watcher

    def check_not_replacing(self, folder: RunFolder) -> None:
        subject = [self.source.name, ", ".join(spec.label for spec in self.specs), self.split]
        if (summary := folder.summary()) and (held := [summary[key] for key in ("model", "env", "split")]) != subject:
            raise UsageError("{} holds the scores of {} on {} ({}); choose another --out".format(folder.path, *held))

    async def run(self, trained: Path | None, own: Path | None, finished: Finished) -> Evaluation:
        parts = {}
        async with EnvPool(trained or own) as pool:
            mix = [await Tasks.open(spec, pool) for spec in self.specs]
            async with (
                open_player(self.source, own, self.settings.max_context) as player,
                open_statement_judge(self.judge, own) as judge,
            ):
                for tasks in mix:
                    settings = self._settings_for(tasks)
                    agent = replace(Agent.from_settings(settings), judge=judge)
                    players = [identity(one) for one in (self.source, self.judge) if one]
                    kept = finished.of(tasks.spec, self.split, players, settings.model_dump())
                    played = await play_held_out(
                        player, [tasks], self.split, self.count, agent, pool, self.concurrency, self.watcher, kept
                    )
                    parts[tasks.spec.label] = self._result(tasks.spec.label, tasks.held_out, played)
                usage = {self.source.name: asdict(player.usage)} if isinstance(player, ServedModel) else {}
        episodes = [episode for part in parts.values() for episode in part.episodes]
        whole = self._result(", ".join(parts), all(tasks.held_out for tasks in mix), episodes)
        if whole.scores.errors == whole.scores.episodes:
            raise EnvError(f"{whole.scores.first_error}\n{len(episodes)} of {len(episodes)} episodes failed.")
        return replace(whole, usage=usage | usage_in(own), by_env=parts if len(parts) > 1 else {})

    def _settings_for(self, tasks: Tasks) -> AgentSettings:
        if "max_tokens" in self.settings.model_fields_set or not tasks.reply_tokens:
            return self.settings
        return self.settings.model_copy(update={"max_tokens": tasks.reply_tokens})

    def _result(self, label: str, held_out: bool, episodes: Sequence[Episode]) -> Evaluation:
        held_out = held_out and self.split != "train"
        return Evaluation(label, self.source.name, self.split, held_out, score(episodes), episodes)


def _save(result: Evaluation, folder: RunFolder, settings: AgentSettings) -> None:
    envs = by_env(result.episodes).values()
    stored = [episode for own in envs for episode in own[: max(_STORED_EPISODES // len(envs), 1)]]
    folder.episodes.drop_after(-1)
    folder.episodes.save(0, result.split, stored, settings.representation)
    write_text(folder.summary_file, encode(result.summary(), indent=2))
    write_report([folder], folder.report_file)
