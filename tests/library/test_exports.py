import inspect
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import worldloop
from tests.library.test_objects import logits_of, noise_env, with_steps
from tests.quick_runs import FLUENT, quick
from worldloop import Observation, Run, Step, UsageError, load_agent
from worldloop.envs import FrozenLake
from worldloop.episode import Call, Reply
from worldloop.exports.agent import TrainedAgent
from worldloop.inference.scheduler import Scheduler
from worldloop.recipes.schema import AgentSettings
from worldloop.runs.agent_file import NAME, Prompt

LAKE = "envs=[{name: frozenlake, options: {tile: 8}}]"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    recipe = quick(*FLUENT, LAKE, "evaluation={episodes: 2, every: 31, validation_episodes: 8, controls: false}")
    worldloop.train(recipe, folder := tmp_path_factory.mktemp("run"))
    return folder


def test_an_export_in_a_fresh_process_makes_the_moves_that_eval_does(run, tmp_path, cli):
    code, said, _ = cli("export", run, "--out", tmp_path / "agent", "--json")
    assert code == 0 and json.loads(said) == {"path": str(tmp_path / "agent"), "step": 64, "dtype": "float32"}
    command = [sys.executable, "-m", "benchmarks.exported_agent", run, tmp_path / "agent", "--boards", "6"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert found["same_moves"] == found["same_replies"] == 6 and found["moves"] > 6


@pytest.mark.parametrize("context", ["history", "turn"])
def test_the_agent_builds_the_prompts_of_a_rollout(run, monkeypatch, context):
    settings = {"temperature": 0, "context": context, "window": 2}
    episodes = worldloop.evaluate("frozenlake", run, episodes=8, agent=settings, controls=False).episodes
    episode = max(episodes, key=lambda one: len(one.turns))
    agent, replies, generate = load_agent(run, **settings), [], Scheduler.generate

    async def recorded(engine, request):
        replies.append(await generate(engine, request))
        return replies[-1]

    monkeypatch.setattr(Scheduler, "generate", recorded)
    for instructions in (None, episode.rules, episode.instructions):
        agent.reset(instructions)
        decisions = [agent.act(turn.observation) for turn in episode.turns]
        assert [one.fields for one in decisions] == [turn.fields for turn in episode.turns]
    assert len(episode.turns) > 1
    assert [reply.trace.tokens for reply in replies] == [turn.reply.trace.tokens for turn in episode.turns] * 3


def test_each_tool_call_is_answered_by_its_own_result():
    class Caller:
        async def generate(self, request):
            self.request = request
            return Reply("", calls=(Call("look", "{}"), Call("go", '{"to": 2}')))

    tools = [{"name": name, "description": "", "parameters": {"type": "object"}} for name in ("look", "go")]
    prompt = Prompt(
        rules="Go.", form="", strategy="tool_call", actions_per_turn=1, separator=",", lenient=False, tools=tools
    )
    agent = TrainedAgent(model := Caller(), AgentSettings(), {"walk": prompt})
    agent.reset()
    assert [json.loads(action)["name"] for action in agent.act("Start.").actions] == ["look", "go"]
    agent.act("A door.", "Arrived.")
    told = [(message.role, message.content.text) for message in model.request.messages]
    assert told == [("system", "Go."), ("user", "Start."), ("assistant", ""), ("tool", "A door."), ("tool", "Arrived.")]
    assert [tool["name"] for tool in model.request.tools] == ["look", "go"]


def test_a_run_with_no_agent_file_has_its_environments_opened(run, tmp_path):
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns(NAME))
    worldloop.export(tmp_path / "run", tmp_path / "agent")
    assert (tmp_path / "agent" / NAME).read_text() == (run / NAME).read_text()


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_exported_weights_can_be_read_by_whoever_the_umask_allows(run, tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        worldloop.export(run, tmp_path / "agent")
    finally:
        os.umask(before)
    modes = {file.name: file.stat().st_mode & 0o777 for file in (tmp_path / "agent").iterdir()}
    assert "model.safetensors" in modes and set(modes.values()) == {mode}


def test_the_best_checkpoint_of_an_unfinished_run_is_exported_with_its_scores(run, tmp_path):
    shutil.copytree(run, copy := tmp_path / "run", ignore=shutil.ignore_patterns("summary.json", "model"))
    rows = [
        row | {"score": 0.875} if (row["kind"], row["step"]) == ("validation", 63) else row for row in Run(run).metrics
    ]
    rows.append(next(row for row in rows if row["kind"] == "validation") | {"step": 63, "score": 0.875})
    (copy / "metrics.jsonl").write_text("".join(json.dumps({"format_version": 1, **row}) + "\n" for row in rows))
    assert worldloop.export(copy, tmp_path / "best", best=True)["step"] == 63
    exported = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "best").state_dict()
    saved = load_file(copy / "checkpoints/step-000063/policy.safetensors")
    assert all(torch.equal(exported[name], weight) for name, weight in saved.items())
    card = huggingface_hub.ModelCard.load(tmp_path / "best/README.md")
    assert card.data.pipeline_tag == "image-text-to-text" and "| 0.875 |" in card.text
    assert FrozenLake().instructions.splitlines()[0] in card.text and str(tmp_path) not in card.content


def test_lora_is_merged_in_the_bases_own_type_or_written_alone(tmp_path, tiny_folder, monkeypatch):
    model = {"name": tiny_folder("qwen2"), "lora": {"rank": 2}}
    worldloop.train(with_steps(2), run := tmp_path / "run", model=model, envs=noise_env())
    load = transformers.AutoModelForCausalLM.from_pretrained
    trained = load(run / "model")
    assert worldloop.export(run, tmp_path / "merged")["dtype"] == "bfloat16"
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert all(torch.equal(weight, trained.state_dict()[name].bfloat16()) for name, weight in merged.items())
    assert load(tmp_path / "merged").dtype == torch.bfloat16

    calls = []

    def instead_of(name):
        def record(*arguments, **options):
            calls.append(real.bind(*arguments, **options).arguments)
            return SimpleNamespace(repo_id="ann/agent")

        real = inspect.signature(getattr(huggingface_hub.HfApi, name))
        monkeypatch.setattr(huggingface_hub.HfApi, name, record)

    instead_of("create_repo"), instead_of("upload_folder")
    worldloop.export(run / "checkpoints/step-000002", tmp_path / "adapter", adapter=True, push="agent")
    assert calls[0]["private"] and (calls[1]["repo_id"], calls[1]["folder_path"]) == ("ann/agent", tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(load(tiny_folder("qwen2"), dtype=torch.float32), tmp_path / "adapter")
    assert torch.allclose(logits_of(adapted), logits_of(trained), atol=1e-4)
    agents = [load_agent(source, temperature=0) for source in (run, tmp_path / "adapter")]
    assert len({agent.reset() or agent.act("Task 1.").text for agent in agents}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"adapter": True}, "has no adapter"),
        ({"dtype": "bf16"}, 'unknown --dtype "bf16"'),
        ({"push": "a/b/c"}, "--push takes a repository"),
        ({"out": "."}, "nothing in it is replaced"),
        ({"source": "."}, "neither a run nor a checkpoint"),
    ],
)
def test_an_export_that_cannot_be_made_writes_nothing(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match=message):
        worldloop.export(**{"source": run, "out": "agent", **arguments})
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_misused_agent_says_how_to_use_it(run, tiny_folder):
    agent = load_agent(run)
    with pytest.raises(UsageError, match=r"call reset\(\) before"):
        agent.act("A lake.")
    agent.reset()
    with pytest.raises(UsageError, match="an Observation, a string or an image"):
        agent.act(Step(Observation()))
    with pytest.raises(UsageError, match='did you mean "temperature"'):
        load_agent(run, temprature=0)
    with pytest.raises(UsageError, match="what `worldloop export` wrote"):
        load_agent(tiny_folder("llama"))


def test_the_version_is_printed(cli):
    from importlib.metadata import version

    assert cli("--version")[:2] == (0, f"worldloop {version('worldloop')}\n")
