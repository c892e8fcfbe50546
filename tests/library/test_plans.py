"""Several plans at each turn, of which the critic or a vote picks one."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import worldloop
from tests.games import Doors, Says
from tests.quick_runs import LOTTERY, quick
from worldloop import UsageError, load_agent
from worldloop.exports.agent import TrainedAgent
from worldloop.inference.scheduler import Scheduler
from worldloop.recipes.schema import AgentSettings
from worldloop.rollout.plans import Planner
from worldloop.runs.agent_file import AgentFile
from worldloop.runs.folder import RunFolder

DOORS = (
    "stages.sft={kind: sft, steps: 30, tasks: 32, lr: 1e-2, lr_decay: 0.9}",
    *LOTTERY,
    "envs=[{name: 'tests.games:Doors'}]",
    "evaluation={episodes: 2, untrained: false, every: 0, greedy: false, controls: false}",
    "logging.checkpoint_every=100",
)


class AlwaysLeft(Doors):
    def step(self, action):
        self.door = "Left"
        return super().step(action)


def trained(folder, *overrides):
    worldloop.train(quick(*DOORS, *overrides), folder)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("run"), "stages.rl.steps=2", "stages.rl.critic_lr=1e-2")


def agent_of(run, model, plans):
    prompts = AgentFile.inside(run).prompts
    agent = TrainedAgent(model, AgentSettings(strategy="no_think"), prompts, Planner(plans))
    agent.reset()
    return agent


def test_a_vote_counts_actions_and_passes_over_replies_that_have_none(run):
    says = Says("?", "?", "?", "<answer>Left</answer>", "Hm. <answer>Right</answer>", "<answer> Right </answer>")
    decision = agent_of(run, says, 6).act("Left")
    assert (decision.actions, decision.text) == (("Right",), "Hm. <answer>Right</answer>")
    assert len({request.seed for request in says.requests}) == 6


def test_a_tie_goes_to_the_reply_that_one_plan_would_get(run):
    one, two = (Says("<answer>Left</answer>", "<answer>Right</answer>") for _ in range(2))
    assert agent_of(run, one, 1).act("Left") == agent_of(run, two, 2).act("Left")
    assert one.requests[0] == two.requests[0]


@pytest.mark.parametrize("without", ["[]", "[sampled_values]"])
def test_the_plan_is_the_one_that_the_stored_head_values_most(tmp_path, monkeypatch, without):
    run = RunFolder(trained(tmp_path, "stages.rl.steps=2", "stages.rl.critic_lr=1e-2", f"model.without={without}"))
    agent, replies, generate = load_agent(run.path, plans=8, temperature=3), [], Scheduler.generate

    async def recorded(engine, request):
        replies.append(reply := await generate(engine, request))
        return reply

    monkeypatch.setattr(Scheduler, "generate", recorded)
    agent.reset()
    decision = agent.act("Left")
    model = transformers.AutoModelForImageTextToText.from_pretrained(run.model)
    head = load_file(run.checkpoint(run.checkpoints()[-1]) / "learner.safetensors")["critic/value_head.weight"][0]

    def value(reply):
        return model.model(input_ids=torch.tensor([reply.trace.tokens.ids[:-1]])).last_hidden_state[0, -1] @ head

    assert len({reply.text for reply in replies}) > 2
    assert decision.text == max((reply for reply in replies if reply.text.strip()), key=value).text


@pytest.mark.parametrize("lora", ["null", "{rank: 8}"])
def test_a_second_model_that_has_learned_the_values_makes_a_random_policy_play_well(run, tmp_path, lora, cli):
    env = f"{__name__}:AlwaysLeft"
    only_the_critic = "{kind: rl, steps: 20, tasks: 16, lr: 3e-3, algorithm: {critic: model, critic_warmup: 20}}"
    trained(tmp_path, f"model={{name: '{run}', lora: {lora}}}", f"envs=['{env}']", f"stages=[{only_the_critic}]")

    def evaluated(*flags):
        return json.loads(cli("eval", "--env", env, "--model", tmp_path, "--episodes", 60, *flags, "--json")[1])

    one, vote, critic = evaluated(), evaluated("--plans", 8, "--choose", "vote"), evaluated("--plans", 8)
    assert max(one["success_rate"], vote["success_rate"]) < 0.7 < 0.9 < critic["success_rate"]
    assert "plans" not in one and critic["plans"] == {"count": 8, "choose": "critic"}


def test_scores_with_other_plans_are_not_replaced(run, tmp_path):
    worldloop.evaluate("tests.games:Doors", run, plans=2, out=tmp_path)
    with pytest.raises(UsageError, match="holds scores with other plans"):
        worldloop.evaluate("tests.games:Doors", run, plans=2, choose="vote", out=tmp_path)


def test_a_vote_among_one_plan_is_pointed_out(run, caplog):
    load_agent(run, plans=2, choose="vote")
    assert "nothing to vote on" not in caplog.text
    load_agent(run, choose="vote")
    assert "nothing to vote on" in caplog.text


def test_a_checkpoint_from_before_the_critic_names_where_to_find_it(tmp_path):
    stages = "[{kind: sft, steps: 1, tasks: 2, lr: 1e-3, expert_share: 0}, {kind: rl, steps: 1, tasks: 2, lr: 1e-3}]"
    run = RunFolder(trained(tmp_path, f"stages={stages}"))
    with pytest.raises(UsageError, match=r"stage sft .* has no critic; name \S+step-000002, or vote"):
        load_agent(run.checkpoint(1), plans=2)
    with pytest.raises(UsageError, match="holds only the model that the run began with"):
        load_agent(run.initial_model, plans=2)
    shutil.rmtree(run.checkpoint(2))
    with pytest.raises(UsageError, match="has no critic; train until stage rl has a checkpoint"):
        load_agent(run.checkpoint(1), plans=2)


def test_plans_that_cannot_be_chosen_are_refused(run, tmp_path):
    worldloop.export(run, export := tmp_path / "export")
    cases = [
        (run, {"plans": 0}, "from 1 to 256"),
        (run, {"plan": 2}, 'did you mean "plans"'),
        (run, {"plans": 2, "choose": "votes"}, 'did you mean "vote"'),
        (run, {"plans": 2, "temperature": 0}, "all plans are the same"),
        (export, {"plans": 2}, "only a run's checkpoints keep"),
        (trained(tmp_path / "a", "stages.rl.algorithm=reinforce_pp"), {"plans": 2}, "stage rl .* has no critic"),
        (trained(tmp_path / "b", "stages.rl.algorithm=turn_ppo"), {"plans": 2}, "before its plan"),
    ]
    for source, arguments, message in cases:
        with pytest.raises(UsageError, match=message):
            load_agent(source, **arguments)
    with pytest.raises(UsageError, match="expert is no model"):
        worldloop.evaluate("frozenlake", "expert", plans=2, choose="vote")


@pytest.mark.parametrize("name, value", [("plans", 8), ("choose", "vote")])
def test_looking_ahead_as_an_agent_setting_is_pointed_to_its_flag(cli, name, value):
    code, _, errors = cli("eval", "--env", "frozenlake", "--model", "random", "--agent", f"{name}={value}")
    assert code == 2 and f"give it with --{name}" in errors
