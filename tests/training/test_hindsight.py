import asyncio
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.games import Doors, Says, as_episodes, converse, credit, gradient, learner, sampler, spec
from tests.quick_runs import FLUENT, LOTTERY, quick
from worldloop import UsageError, train
from worldloop.envs import FrozenLake
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Task
from worldloop.episode import Ending, Episode, Message, Observation, Reply, Turn
from worldloop.models.logprobs import Sample
from worldloop.recipes.schema import AgentSettings
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play
from worldloop.runs.folder import RunFolder
from worldloop.training.hindsight import are_choices, corrections_of
from worldloop.training.preflight import dry_run

NO_STATEMENTS = "rewards={state: 0, prediction: 0}"
WRONG = "<think><observation>goal: above</observation><reasoning>Go.</reasoning><prediction>x</prediction></think>"


def first_turn(env, reply, relabels=True):
    async def run():
        agent = replace(Agent.from_settings(AgentSettings()), relabels=relabels)
        async with EnvPool() as pool:
            return await play(Says(reply), [Task(env, 1, 0, 0)], agent, pool)

    return asyncio.run(run())[0].turns[0]


def test_a_turn_is_relabelled_with_the_truth_about_the_actions_that_were_played():
    (lake := FrozenLake()).reset(1)
    assert (lake.player, lake.goal, lake.holes) == ((1, 0), (2, 1), {(0, 0), (2, 3)})
    # The second move reaches the goal, so the third is never played.
    turn = first_turn(spec("frozenlake"), f"{WRONG}<answer>Right, Down, Up</answer>")
    assert turn.actions == ("Right", "Down") and turn.relabelled == (
        "<think><observation>holes: above same column, below right; goal: below right</observation>"
        "<reasoning>goal: below right, hole just above, play ",
        "Right",
        ". goal: below same column, play ",
        "Down",
        "</reasoning><prediction>holes: above left, same row right; goal: same row same column</prediction></think>"
        "<answer>Right, Down</answer>",
    )


@pytest.mark.parametrize(
    ("env", "answer", "relabels"),
    [
        ("frozenlake", "Right", False),
        ("frozenlake", "Right, Jump", True),
        ("frozenlake", "", True),
        (Doors, "Left", True),
    ],
)
def test_a_turn_with_no_state_or_no_valid_action_is_not_relabelled(env, answer, relabels):
    assert first_turn(spec(env), f"{WRONG}<answer>{answer}</answer>", relabels).relabelled == ()


@pytest.mark.parametrize("start", ["<think>go", " <think>go", "go"])
def test_an_action_and_the_choice_to_go_on_or_stop_have_no_loss(start):
    pieces = [start, " U", "p", ".", " go", " Left", "</", "think>", "Up"]
    chosen = are_choices(pieces, ("<think>go ", "Up", ". go ", "Left", "</think>Up"))
    assert list(itertools.compress(pieces, chosen)) == [" U", "p", ".", " Left", "</"]


def test_only_a_reply_that_was_wrong_and_fits_is_corrected(network):
    renderer = network("llama").renderer
    said, true = ("goal: left, ", "Up", ". Done"), ("goal: right, ", "Up", ". Done")
    trace = renderer.demonstration([Message("user", Observation("Go."))], "".join(said))
    turns = tuple(Turn(Observation(), Reply("".join(said), trace=trace), relabelled=one) for one in (said, (), true))
    (found,) = corrections_of(episode := Episode("lake", 0, turns, Ending.TURN_LIMIT), renderer, 1000)
    *learned, last = [found.tokens.ids[place] for place in found.targets]
    assert found.tokens.startswith(trace.context) and last == renderer.end_id
    assert renderer.tokenizer.decode(learned).split() == ["goal:", "right,", "Done"]
    assert not corrections_of(episode, renderer, len(found.tokens) - 1)


def test_the_loss_gains_the_corrections_nll_for_each_reply_token(network):
    episodes = as_episodes(converse(sampler(net := network("llama")), images=False))
    plain, trainer = learner(net, algorithm="grpo"), learner(net, algorithm={"name": "grpo", "hindsight": 2})
    batch = credit(episodes, plain)
    tokens, without = batch.samples[2][0].tokens, gradient(plain, batch)
    batch = replace(batch, corrections=[[], [], [Sample(tokens, np.array([len(tokens) - 2]))], []])
    assert [len(part.corrections[0]) for part in batch.split(2, net.device)] == [0, 1]
    found, losses = gradient(trainer, batch), trainer.backward(batch, 1)[0]

    net.enable(())
    logits = net.model(torch.tensor([tokens.ids[:-2]])).logits[0, -1:]
    nll = -net.log_softmax(logits, 1.0)[0, tokens.ids[-2]] / len(batch.episodes)
    weights = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
    expected = torch.cat([one.flatten() for one in torch.autograd.grad(2 * nll, weights)])
    assert losses["hindsight_nll"] == pytest.approx(nll.item(), rel=1e-4) and expected.norm() > 1e-3
    torch.testing.assert_close(found - without, expected, atol=1e-5, rtol=1e-3)


def test_a_run_learns_from_corrections_and_says_when_there_can_be_none(tmp_path, caplog):
    settings = ("stages.rl.algorithm.hindsight=1", "stages.rl.steps=2", "evaluation.controls=false")
    train(quick(*FLUENT, *settings), tmp_path / "lake")
    assert [row for row in RunFolder(tmp_path / "lake").metrics() if row["kind"] == "train"][-1][
        "hindsight_nll"
    ] > 0 and "hindsight" not in caplog.text
    train(quick(*LOTTERY, *settings), tmp_path / "lottery")
    assert "hindsight did nothing" in caplog.text


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        (LOTTERY, True),
        (["agent.strategy=no_think", NO_STATEMENTS], True),
        (["agent.strategy=free_think", NO_STATEMENTS], False),
    ],
)
def test_a_dry_run_says_where_there_can_be_none(settings, warns, caplog):
    dry_run(quick(*settings, "stages.rl.algorithm.hindsight=1"))
    assert ("hindsight will do nothing" in caplog.text) == warns


def test_replay_is_refused():
    with pytest.raises(UsageError, match="replay keeps no relabelled"):
        quick("stages.rl.group_size=2", "stages.rl.algorithm={name: grpo, replay: 4, hindsight: 1}")
