"""The commands. Each imports what it needs when it runs, so that the quick ones stay quick."""

import asyncio
import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from worldloop.cli import compare, wm
from worldloop.cli.arguments import (
    ENV_HELP,
    Api,
    AsJson,
    BaseUrl,
    EnvName,
    JudgeApi,
    MaxTurns,
    Options,
    RecipeName,
    Timeout,
    Workers,
    assignments,
    results_only,
    stoppable,
)
from worldloop.cli.console import errors, output, print_controls, print_estimate, print_scores, print_table
from worldloop.envs.base import DEFAULT_TIMEOUT, EnvSpec
from worldloop.errors import UsageError
from worldloop.recipes.loading import built_in_recipes, find_recipe, load_recipe
from worldloop.recipes.yaml_reader import yaml_text

app = typer.Typer(
    help="Train multi-turn agents that model the world they act in.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(wm.app, name="wm")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # slow to import

        print(f"worldloop {version('worldloop')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _warn_unless(held_out: bool) -> None:
    if not held_out:
        output.print(
            "Not held out: these tasks may have been trained on, since the environment does not tell them apart."
        )


@app.command()
def train(
    recipe: RecipeName,
    overrides: Annotated[list[str] | None, typer.Argument(help="Such as seed=1 or stages.rl.steps=500.")] = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check the recipe, and estimate its memory.")] = False,
    ranks: Annotated[int | None, typer.Option(min=1, help="For --dry-run: the ranks that torchrun will start.")] = None,
    as_json: AsJson = False,
    gpu_memory: Annotated[
        float | None, typer.Option(help="For --dry-run: a GPU's memory in GiB, such as 24. Says what fits there.")
    ] = None,
    from_checkpoint: Annotated[
        Path | None,
        typer.Option("--from", help="Fork: go on from this checkpoint, or this run's last, in a new --out."),
    ] = None,
) -> None:
    """Run a recipe. Run it again to resume."""
    settings = load_recipe(recipe, overrides or ())
    if gpu_memory is not None and not (dry_run and 0 < gpu_memory < 1e6):
        raise UsageError("--gpu-memory is for --dry-run, and takes a number of GiB above 0, such as 24")
    if dry_run:
        from worldloop.training.preflight import dry_run as estimate_for

        with results_only(as_json):
            estimate = estimate_for(settings, ranks, gpu_memory)
        if estimate and as_json:
            print(json.dumps(estimate))
        elif estimate:
            print_estimate(estimate)
        return
    if ranks:
        raise UsageError("--ranks is for --dry-run; to train on many, use torchrun or cluster.learners")
    if out is None:
        raise UsageError("give the run a folder with --out, or only check it with --dry-run")
    from worldloop.cli.display import Display
    from worldloop.training.loop import train

    with stoppable(resumes=True), results_only(as_json), Display() as display:
        summary = train(settings, out, watcher=display, from_checkpoint=from_checkpoint)
    if not summary:  # under torchrun, the first rank reports
        return
    if as_json:
        print(json.dumps(summary))
        return
    rows = []
    for row in summary["tests"]:
        rows.append((row["stage"] + row["kind"].removeprefix("test").replace("_", ", "), row))
        rows += [(f"  {label}", scores) for label, scores in row.get("by_env", {}).items()]
    print_scores(f"{summary['episodes']} test tasks", rows)
    last = [row for row in summary["tests"] if row["kind"] == "test"][-1]
    print_controls(summary.get("controls", {}), last)
    if "transition_accuracy" in summary:
        output.print(f"The world model is exactly right on {summary['transition_accuracy']:.3f} of held-out turns.")
    _warn_unless(summary["held_out"])
    output.print(f"Report: {out / 'report.html'}")


app.command()(compare.sweep)
app.command()(compare.view)


@app.command()
def export(
    source: Annotated[Path, typer.Argument(help="A checkpoint, or a run, which stands for its last one.")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    best: Annotated[bool, typer.Option("--best", help="Take the checkpoint with the best validation score.")] = False,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write LoRA's adapter alone, and merge nothing.")] = False,
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16. By default the base model's.")
    ] = None,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Also upload it to the Hugging Face Hub.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make that repository public, if it is new.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a trained model to a folder, with its prompts and a model card."""
    from worldloop.exports.folder import export

    with results_only(as_json):
        done = export(source, out, best=best, adapter=adapter, dtype=dtype, push=push, public=public)
    if as_json:
        print(json.dumps(done))
    else:
        output.print(
            f"Step {done['step']} is in {out}, in {done['dtype']}." + f" It is uploaded to {push}." * bool(push)
        )


@app.command("eval")
def evaluate(
    env: Annotated[list[str], typer.Option(help=f"{ENV_HELP} Give it several times, or as suite for all five tasks.")],
    model: Annotated[
        str, typer.Option(help="A hub id, a folder, a run or its checkpoint, an API model, expert or random.")
    ],
    base_url: BaseUrl = None,
    served: Api = None,
    episodes: Annotated[
        int | None, typer.Option(help="Tasks to play. By default the run's own number, all of a dataset's, or 100.")
    ] = None,
    samples: Annotated[int, typer.Option(help="Plays of each task, for pass@k and a majority vote.")] = 1,
    plans: Annotated[int, typer.Option(help="Replies to sample at each turn, of which one is played.")] = 1,
    choose: Annotated[
        Literal["critic", "vote"],
        typer.Option(help="Play the plan that the critic values most, or the commonest."),
    ] = "critic",
    split: Annotated[Literal["train", "validation", "test"], typer.Option(help="Which tasks to play.")] = "test",
    option: Options = None,
    max_turns: MaxTurns = None,
    actions_per_turn: Annotated[
        int | None, typer.Option(min=1, help="Replaces its limit on a reply's actions.")
    ] = None,
    workers: Workers = None,
    timeout: Timeout = None,
    agent: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="An agent setting, such as temperature=0.")
    ] = None,
    judge: Annotated[str | None, typer.Option(help="The model that scores statements about a state in words.")] = None,
    judge_base_url: BaseUrl = None,
    judge_served: JudgeApi = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    processor: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Such as do_image_splitting=false.")
    ] = None,
    template: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For the chat template, as enable_thinking=false.")
    ] = None,
    controls: Annotated[
        bool | None,
        typer.Option(help="Also score a constant answer and blanked images. By default, unless an API model is used."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the scores, the episodes and a report.")] = None,
    gif: Annotated[Path | None, typer.Option(help="Save each environment's first episode in this GIF.")] = None,
    as_json: AsJson = False,
    min_score: Annotated[float | None, typer.Option(help="Exit with 3 if the score is below this, as for CI.")] = None,
) -> None:
    """Score a model on held-out tasks, with 95% intervals."""
    from worldloop.cli.display import Display
    from worldloop.evaluation.evaluate import evaluate
    from worldloop.runs.gif import check_replaceable, save_gif

    if gif:
        check_replaceable(gif)
    if not judge and (judge_base_url or judge_served):
        raise UsageError("the judge has no name; give it with --judge")
    if flags := sorted({"plans", "choose"} & set(assignments(agent))):
        raise UsageError(f"{flags[0]} is no agent setting; give it with --{flags[0]}")
    with stoppable(resumes=out is not None), results_only(as_json), Display() as display:
        result = evaluate(
            env,
            model,
            base_url=base_url,
            served=assignments(served),
            episodes=episodes,
            samples=samples,
            plans=plans,
            choose=choose,
            split=split,
            options=assignments(option),
            max_turns=max_turns,
            actions_per_turn=actions_per_turn,
            workers=workers,
            timeout=timeout,
            agent=assignments(agent),
            judge={"name": judge, "base_url": judge_base_url, **assignments(judge_served)} if judge else None,
            device=device,
            processor=assignments(processor),
            template=assignments(template),
            controls=controls,
            out=out,
            watcher=display,
        )
    summary = result.summary()
    if summary["errors"]:
        errors.print(f"{summary['errors']} episodes failed, and count as unsolved. The first: {summary['first_error']}")
    if as_json:
        print(json.dumps(summary))
    else:
        rows = [*summary["by_env"].items(), ("mean", summary)] if result.by_env else [(summary["env"], summary)]
        title = f"{summary['episodes'] // samples} {split} tasks" + f" x {samples}" * (samples > 1)
        if plans > 1:
            output.print(f"At each turn, {plans} plans were sampled, and one was chosen by {choose}.")
        print_scores(title, rows)
        print_controls(summary["controls"], summary)
        _warn_unless(summary["held_out"] or split == "train")
        if out:
            output.print(f"Report: {out / 'report.html'}")
    if gif:
        save_gif([part.episodes[0] for part in result.by_env.values() or [result]], gif)
    if min_score is not None and not result.scores.score >= min_score:
        errors.print(f"The score is {result.scores.score:.4g}, which is below {min_score:g}.", style="red")
        raise typer.Exit(3)


@app.command()
def serve(
    model: Annotated[str, typer.Argument(help="A run or its checkpoint, an export, a hub id or a folder.")],
    host: Annotated[str, typer.Option(help="Any but a loopback address needs WORLDLOOP_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, any free one.")] = 8500,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    max_clients: Annotated[int, typer.Option(min=1, help="Calls that are answered at once.")] = 64,
    max_request_bytes: Annotated[int, typer.Option(min=1, help="In one request.")] = 32 * 2**20,
) -> None:
    """Serve a model to an agent program, by OpenAI's and Anthropic's APIs."""
    from worldloop.exports.serving import serve

    def announce(address: str) -> None:
        errors.print(f"OPENAI_BASE_URL={address}/v1\nANTHROPIC_BASE_URL={address}\nCtrl-C stops it.")

    with stoppable(resumes=False):
        serve(model, host, port, device, max_clients, max_request_bytes, announce)


@app.command()
def play(
    env: EnvName,
    seed: Annotated[int, typer.Option(help="Which task.")] = 0,
    option: Options = None,
    max_turns: MaxTurns = None,
    gif: Annotated[Path | None, typer.Option(help="Save the episode in this GIF.")] = None,
) -> None:
    """Play an environment by hand."""
    from worldloop.cli.hand_play import play_by_hand
    from worldloop.runs.gif import check_replaceable, save_gif

    if gif:
        check_replaceable(gif)
    episode = play_by_hand(EnvSpec(env, assignments(option), max_turns=max_turns), seed)
    if gif:
        save_gif(episode, gif)


@app.command("check-env")
def check_env(
    env: EnvName,
    option: Options = None,
    seeds: Annotated[int, typer.Option(min=2, help="How many tasks to try.")] = 20,
    workers: Workers = None,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Check an environment against the interface."""
    from worldloop.rollout.checks import check_env

    spec = EnvSpec(env, assignments(option), workers=workers or 0, timeout=timeout or DEFAULT_TIMEOUT)
    with results_only(as_json):
        findings = asyncio.run(check_env(spec, seeds))
    failed = [finding for finding in findings if finding.status == "fail"]
    if as_json:
        print(json.dumps({"ok": not failed, "checks": [vars(finding) for finding in findings]}))
    else:
        for finding in findings:
            style = {"ok": "green", "note": "yellow", "fail": "red"}[finding.status]
            output.print(f"{finding.status:4}  {finding.check}: {finding.detail}", style=style)
    if failed:
        raise UsageError(failed[0].detail)


@app.command("list")
def list_(
    recipe: Annotated[str | None, typer.Argument(help="Print this recipe, to copy and change.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the environments, recipes and algorithms."""
    from worldloop.algorithms.presets import PRESETS
    from worldloop.envs.loading import BUILT_IN, env_class

    if recipe:
        settings = load_recipe(recipe).model_dump(mode="json")
        print(json.dumps(settings) if as_json else yaml_text(find_recipe(recipe).read_bytes(), recipe).rstrip())
        return
    headlines = {name: path.read_text(encoding="utf-8").splitlines()[0] for name, path in built_in_recipes().items()}
    catalogue = {
        "environments": {name: (env_class(name, {}).__doc__ or "").partition("\n")[0] for name in BUILT_IN},
        "recipes": {name: headline.removeprefix("# ") for name, headline in headlines.items()},
        "algorithms": {name: preset.summary for name, preset in PRESETS.items()},
    }
    if as_json:
        print(json.dumps(catalogue))
        return
    for title, entries in catalogue.items():
        print_table([title.ljust(18), ""], entries.items())
        output.print()
