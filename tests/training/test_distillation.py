import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM

import worldloop
from tests.games import as_episodes, converse, sampler
from tests.quick_runs import final_weights, quick
from tests.vllm_server import Vllm, serving
from worldloop import Message, Observation, UsageError
from worldloop.model_loader import load_model
from worldloop.recipes.schema import AgentSettings, ModelSettings, TeacherSettings
from worldloop.recipes.sources import ModelSource
from worldloop.rollout.agent import Agent
from worldloop.runs.folder import RunFolder
from worldloop.training.distillation import Teacher
from worldloop.training.learner import Learner

ONE_GAME = (
    "envs=[{name: frozenlake, options: {tile: 8}, max_turns: 2}]",
    "evaluation={episodes: 1, untrained: false, every: 0, greedy: false, controls: false}",
)
WARM_START = "{kind: sft, steps: 12, tasks: 4, lr: 1e-2}"


def distilling(teacher, steps):
    algorithm = "{name: grpo, advantage: none}"
    return f"{{kind: rl, steps: {steps}, tasks: 16, lr: 5e-3, teacher: {teacher}, algorithm: {algorithm}}}"


def rl_rows(out):
    return [row for row in RunFolder(out).metrics() if (row["kind"], row["stage"]) == ("train", "rl")]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    worldloop.train(quick(*ONE_GAME, f"stages=[{WARM_START}]"), out := tmp_path_factory.mktemp("teacher"))
    return out


def test_a_fresh_student_nears_its_teacher_over_turns_with_images(teacher, tmp_path):
    worldloop.train(quick(*ONE_GAME, f"stages=[{distilling(teacher, 12)}]"), tmp_path)
    first, *_, last = (row["teacher_kl"] for row in rl_rows(tmp_path))
    assert 0 < last < 0.7 * first


def test_a_teacher_equal_to_the_student_changes_nothing(teacher, tmp_path):
    worldloop.train(quick(*ONE_GAME, f"stages=[{WARM_START}, {distilling(teacher, 1)}]"), tmp_path)
    assert [(row["teacher_kl"], row["grad_norm"]) for row in rl_rows(tmp_path)] == [(0, 0)]
    assert final_weights(tmp_path) == final_weights(teacher)


@pytest.mark.parametrize("before", ["", f"{WARM_START}, "])
def test_another_vocabulary_is_refused_before_any_step(tiny_folder, tmp_path, before):
    with pytest.raises(UsageError, match="has another vocabulary"):
        worldloop.train(quick(*ONE_GAME, f"stages=[{before}{distilling(tiny_folder('llama'), 1)}]"), tmp_path)
    assert not RunFolder(tmp_path).checkpoints()


def test_a_policy_with_nothing_to_show_itself_is_warned_of(tmp_path, caplog):
    worldloop.train(quick(*ONE_GAME, f"stages=[{distilling('self', 1)}]"), tmp_path)
    assert "the teacher self taught nothing" in caplog.text


def test_a_teacher_on_a_vllm_server_scores_turns_with_images_as_a_local_one_does(network, tiny_folder):
    student, folder = Learner(network("qwen2_5_vl"), 512), tiny_folder("qwen2_5_vl")
    student.policy.head.weight.data *= 1.5
    episodes, agent = as_episodes(converse(sampler(student.policy))), Agent.from_settings(AgentSettings())

    async def ratios(**source):
        return await (await Teacher.load(TeacherSettings(**source), student, agent)).log_ratios(episodes)

    with serving(vllm := Vllm(folder)) as url:
        served, local = asyncio.run(ratios(name="tiny", base_url=f"{url}/v1")), asyncio.run(ratios(name=str(folder)))
        # The server keeps the few tokens that a policy may never write, and here each is as likely as any other.
        assert local.abs().mean() > 0.2 and 0 < (served - local).min() <= (served - local).max() < 0.12
        vllm.scale_out = False
        with pytest.raises(UsageError, match="--enable-scale-out"):
            asyncio.run(ratios(name="tiny", base_url=url))
        student = Learner(network("nano"), 512)
        with pytest.raises(UsageError, match="has another vocabulary"):
            asyncio.run(ratios(name="tiny", base_url=url))


def test_a_world_model_learns_from_a_larger_one(tmp_path):
    def world_model(out, width, stage):
        settings = {
            "model": {"name": "nano", "nano": {"width": width, "layers": 1, "corpus": 20}},
            "record": {"env": {"name": "frozenlake", "options": {"view": "text"}, "max_turns": 2}, "episodes": 40},
            "envs": [{"name": "next_observation", "options": {"history": 0, "reasoning": False, "without": ["short"]}}],
            "agent": {"max_tokens": 8, "temperature": 1.0},
            "stages": [stage],
            "evaluation": {"episodes": 1, "untrained": False, "every": 0, "greedy": False, "controls": False},
        }
        return worldloop.train(settings, out)

    world_model(tmp_path / "large", 64, {"kind": "sft", "steps": 15, "tasks": 4, "lr": 1e-2})
    teaching = {"teacher": str(tmp_path / "large"), "algorithm": {"name": "grpo", "advantage": "none"}}
    world_model(tmp_path / "small", 32, {"kind": "rl", "steps": 12, "tasks": 32, "lr": 2e-2, **teaching})
    first, *_, last = (row["teacher_kl"] for row in rl_rows(tmp_path / "small"))
    assert 0 < last < 0.8 * first


def test_the_policy_teaches_itself_with_the_answer_in_its_prompt(tiny_folder, tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text("question,answer\nWhich number?,42\n")
    folder, given = str(tiny_folder("llama")), {"options": {"test": str(table)}, "controls": False}
    (episode,) = worldloop.evaluate("dataset", folder, agent={"strategy": "raw", "max_tokens": 4}, **given).episodes
    policy = asyncio.run(load_model(ModelSource(name=folder), None, ModelSettings(name=folder))).policy
    learner, trace = Learner(policy, 512), episode.turns[0].reply.trace
    agent = Agent.from_settings(AgentSettings(strategy="raw"))
    found = asyncio.run(Teacher(None, learner, agent).log_ratios([episode]))

    def logprobs(system):
        messages = [Message("system", Observation(system)), Message("user", episode.turns[0].observation)]
        ids = torch.tensor([*policy.renderer.encode(messages).ids, *trace.ids])
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0, -len(trace.ids) - 1 : -1]
        return logits.index_fill(1, torch.tensor(policy.banned_ids).long(), -torch.inf).log_softmax(1)[
            range(len(trace.ids)), trace.ids
        ]

    shown = f"Here is a right answer to the task that follows.\n42\nNow do the task yourself.\n{episode.instructions}"
    torch.testing.assert_close(found, logprobs(episode.instructions) - logprobs(shown), atol=2e-4, rtol=0)
    assert found.abs().max() > 1e-3
