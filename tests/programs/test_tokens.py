"""A program's calls train on exactly the tokens that were sampled."""

import asyncio
import json
import random
from dataclasses import replace

import pytest
import torch

from tests.games import credit, gradient, learner, load_weights, run_episodes, sampler
from tests.programs.clients import CHAT_TOOLS, Script, png, roll_out, say, user
from worldloop import Ending, Env, Episode, Observation, Step, Turn
from worldloop.algorithms.presets import PRESETS
from worldloop.envs.base import EnvSpec
from worldloop.episode import Call, ModelCall, Reply, Tokens, TokenTrace
from worldloop.models.base import Sampling
from worldloop.objects import given
from worldloop.recipes.schema import AgentSettings
from worldloop.rollout.agent import Agent
from worldloop.training.batch import make_batch
from worldloop.training.sft import tokenized


def noise(text):
    return random.Random(text.strip()).random()


async def two_turns(client, task, **settings):
    messages = await say(client, [{"role": "system", "content": "Talk."}, user(task["question"])], **settings)
    return noise((await say(client, [*messages, user("More.")], **settings))[-1]["content"])


def parents(episode):
    return [turn.call.parent for turn in episode.turns]


def rows(episode):
    return [sample.tokens for sample in make_batch([episode]).samples[0]]


def parity(net, episodes, **algorithm):
    trainer = learner(net, algorithm=algorithm or "grpo")
    return trainer.update(credit(episodes, trainer), 0)


class TwoTurns(Env):
    instructions, strategy, blocking = "Talk.", "raw", False

    def reset(self, seed):
        self.replies = 0
        return Observation(f"What is {seed} + 1?")

    def step(self, action):
        self.replies += 1
        return Step(Observation("More."), noise(action) * (self.replies == 2), terminated=self.replies == 2)


@pytest.mark.parametrize("algorithm", ["grpo", "bi_level_ppo"])
def test_the_gradient_is_that_of_the_same_task_as_an_env(network, tmp_path, algorithm):
    net, seeds = network("llama"), (0, 0, 0, 1, 1, 1)
    with given({"object:TwoTurns": TwoTurns}):
        as_env = run_episodes(sampler(net), EnvSpec("object:TwoTurns"), seeds, max_tokens=8, temperature=0.7)
    trainer = learner(net, algorithm=algorithm)
    expected = gradient(trainer, credit(as_env, trainer)).clone()
    trainer.optimizer.zero_grad()
    found = gradient(trainer, credit(roll_out(sampler(net), tmp_path, two_turns, seeds), trainer))
    assert expected.norm() > 0.1 and (found - expected).abs().max() < 1e-5


def test_ids_that_are_not_the_canonical_encoding_are_kept_and_their_kv_is_reused(network, tmp_path):
    engine = sampler(net := network("llama"))
    load_weights(engine, 7)
    episodes = roll_out(engine, tmp_path, two_turns, range(6))
    tokenizer, firsts = net.renderer.tokenizer, [episode.turns[0].reply for episode in episodes]
    assert any(
        tuple(tokenizer.encode(one.text, add_special_tokens=False)) != one.trace.ids for one in firsts if one.cut
    )
    assert all(rows(episode) == [episode.turns[1].reply.trace.tokens] for episode in episodes)
    assert engine.computed_tokens < sum(len(rows(episode)[0]) for episode in episodes)
    assert {turn.reply.version for episode in episodes for turn in episode.turns} == {7}


def test_streamed_and_plain_calls_give_equal_rows(network, tmp_path):
    async def streamed(client, task):
        messages = [{"role": "system", "content": "Talk."}, user(task["question"])]
        for _ in range(2):
            chunks = await client.chat.completions.create(model="m", messages=messages, stream=True)
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
            messages += [{"role": "assistant", "content": text}, user("More.")]
        return noise(text)

    net = network("llama")
    plain, other = (roll_out(sampler(net), tmp_path, program, range(4)) for program in (two_turns, streamed))
    assert [(rows(one), one.reward) for one in plain] == [(rows(one), one.reward) for one in other]


def test_the_programs_own_sampling_settings_leave_every_ratio_at_1(network, tmp_path):
    async def narrow(client, task):
        return await two_turns(client, task, top_p=0.5, temperature=0, max_tokens=5)

    episodes = roll_out(sampler(net := network("llama")), tmp_path, narrow, (0, 0, 0))
    metrics = parity(net, episodes)
    assert metrics["parity_gap"] < 1e-4 and metrics["clip_fraction"] == 0 and len({one.reward for one in episodes}) == 3
    assert max(len(turn.reply.trace.ids) for episode in episodes for turn in episode.turns) == 5


def test_two_turns_with_pictures_are_one_row(network, tmp_path):
    async def looks(client, task):
        def shown(colour):
            return user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png(colour, 56)}"}}])

        return noise((await say(client, [*await say(client, [shown("red")]), shown("blue")]))[-1]["content"])

    episodes = roll_out(sampler(net := network("qwen2_5_vl")), tmp_path, looks, (0, 0))
    (row,) = rows(episodes[0])
    assert [span.image.getpixel((0, 0)) for span in row.image_spans] == [(255, 0, 0), (0, 0, 255)]
    assert parity(net, episodes)["parity_gap"] < 1e-4
    (refused,) = roll_out(sampler(network("llama")), tmp_path, looks)
    assert refused.ending is Ending.FAILED and "reads only text" in refused.error


async def interleaved(client, task):
    first, other = await say(client, [user("A")]), await say(client, [user("B")])
    first, other = await say(client, [*first, user("A2")]), await say(client, [*other, user("B2")])
    return noise(other[-1]["content"])


async def with_branches(client, task):
    """A second try from the same reply, a side call with two choices, and a compacted history."""
    start = await say(client, [user(task["question"])])
    await say(client, [*start, user("Go on.")])
    await say(client, [user("Summarise.")], n=2)
    await say(client, [user("So far: nothing."), start[-1], user("Go on.")])
    return noise((await say(client, [*start, user("Try again.")]))[-1]["content"])


def test_interleaved_sub_agents_give_two_rows(network, tmp_path):
    (episode,) = roll_out(sampler(network("llama")), tmp_path, interleaved)
    assert parents(episode) == [None, 0, None, 2] and [turn.call.number for turn in episode.turns] == [0, 2, 1, 3]
    assert len(rows(episode)) == 2


@pytest.mark.parametrize("preset", PRESETS)
def test_every_algorithm_trains_on_each_token_of_a_tree_once(network, tmp_path, preset):
    episodes = roll_out(sampler(net := network("llama")), tmp_path, with_branches, (0, 0))
    assert parents(episodes[0]) == [None, None, None, None, 3, 3]
    assert sum(len(sample.targets) for sample in make_batch(episodes).all_samples) == sum(e.length for e in episodes)
    metrics = parity(net, episodes, name=preset, critic_warmup=0)
    assert metrics["parity_gap"] < 1e-4 and metrics["grad_norm"] > 0


def test_splitting_a_row_leaves_the_gradient_unchanged(network, tmp_path):
    episodes = roll_out(sampler(net := network("llama")), tmp_path, two_turns, (0, 0, 0))
    trainer = learner(net, algorithm="grpo")
    whole = credit(episodes, trainer)
    apart = [
        sample for turn in episodes[0].turns for sample in make_batch([replace(episodes[0], turns=(turn,))]).all_samples
    ]
    expected = gradient(trainer, whole).clone()
    trainer.optimizer.zero_grad()
    assert len(apart) == 2 and expected.norm() > 0.1
    torch.testing.assert_close(gradient(trainer, replace(whole, samples=[apart, *whole.samples[1:]])), expected)


def test_a_return_follows_its_own_branch(network):
    def turn(parent, reward):
        reply = Reply("", trace=TokenTrace(Tokens((5,)), (6,), (0.0,)))
        return Turn(Observation(), reply, rewards={"task": reward}, call=ModelCall((), (), 0, parent, 0))

    # A sub-agent's two turns, with a reward of their own. Then a turn with two continuations, and the outcome of 8.
    turns = (turn(None, 0), turn(0, 2), turn(None, 0), turn(2, 4), turn(2, 8))
    episodes = [Episode("", 0, turns, Ending.TERMINATED), Episode("", 0, (turn(None, 1),), Ending.TERMINATED)]
    trainer = learner(network("llama"), algorithm={"advantage": "reward_to_go", "gamma_token": 0.5, "whiten": False})
    assert credit(episodes, trainer).advantages.tolist() == [5, 10, (6 + 4) / 2, 12, 8, 1]


CALLING = Reply(" Adding.\n", calls=(Call("add", '{"a": 1, "b": 2}'),))


def reformatted(message, arguments='{\n "b": 2,\n "a": 1\n}', text="Adding."):
    call = {"id": "mine", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": text}], "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "mine", "content": "3"},
    ]


@pytest.mark.parametrize(
    ("sent_back", "parent"),
    [
        (reformatted, 0),
        (lambda m: [{"role": "assistant", "content": f"Adding.\nCalling: {m.tool_calls[0].to_dict()}"}, user("3")], 0),
        (lambda message: reformatted(message, arguments='{"a": 1, "b": 5}'), None),
        (lambda message: reformatted(message, text="Subtracting."), None),
    ],
)
def test_a_reply_is_found_in_another_format_but_not_with_another_meaning(tmp_path, sent_back, parent):
    async def program(client, task):
        reply = await client.chat.completions.create(model="m", messages=[user("Add.")], tools=CHAT_TOOLS)
        asked = user([{"type": "text", "text": "Add."}])
        await say(client, [asked, *sent_back(reply.choices[0].message)], tools=CHAT_TOOLS)
        return 1

    (episode,) = roll_out(Script([CALLING, "3"]), tmp_path, program)
    assert parents(episode) == [None, parent]
    assert [step.observation.text for step in episode.turns[0].results] == ["3"] * (parent == 0)


def test_an_end_token_that_also_opens_the_next_turn_is_there_once(network, tmp_path):
    renderer = (net := network("llama")).renderer
    renderer.processor.chat_template = (
        "{% for m in messages %}{{ '<|im_end|>' if m.role == 'user' else '<|im_start|>' }}{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{% endif %}"
    )
    renderer = type(renderer)(renderer.processor, net.model.config)

    def ended(request):
        trace = renderer.demonstration(request.messages, "Yes.")
        assert trace.ids[-1] == renderer.tokenizer.convert_tokens_to_ids("<|im_end|>")
        return Reply("Yes.", trace=trace)

    async def program(client, task):
        return len(await say(client, [*await say(client, [user("One?")]), user("Two?")]))

    ((row,),) = map(rows, roll_out(Script([ended]), tmp_path, program))
    assert renderer.decode(row.ids) == "<|im_end|>One?<|im_start|>Yes.<|im_end|>Two?<|im_start|>Yes."


@pytest.mark.parametrize(
    ("choice", "opening"),
    [("required", '<tool_call>{"name": "'), (CHAT_TOOLS[0], '<tool_call>{"name": "add", "arguments":')],
)
def test_a_required_call_is_begun_for_the_model_and_that_start_is_not_trained_on(network, tmp_path, choice, opening):
    async def program(client, task):
        return noise((await say(client, [user("Add.")], tools=CHAT_TOOLS, tool_choice=choice))[-1]["content"])

    episodes = roll_out(sampler(net := network("llama")), tmp_path, program, (0, 0))
    assert net.renderer.decode(episodes[0].turns[0].reply.trace.context.ids).endswith(opening)
    assert episodes[0].turns[0].reply.calls and parity(net, episodes)["parity_gap"] < 1e-4


def test_a_call_in_flight_at_the_end_is_dropped_and_the_engine_goes_on(network, tmp_path):
    async def leaves(client, task):
        side = asyncio.create_task(say(client, [user("A title, please.")]))
        await say(client, [user(json.dumps(task))], max_tokens=2)
        assert not side.done()
        return 1

    (net := network("llama")).renderer.stop_ids = frozenset()
    engine = sampler(net)
    for _ in range(2):
        episodes = roll_out(engine, tmp_path, leaves, range(3), agent={"max_tokens": 1500})
        assert [(one.ending, one.length) for one in episodes] == [(Ending.TERMINATED, 2)] * 3


def test_a_teachers_calls_become_the_learners_own_tokens(network, tmp_path):
    renderer = network("llama").renderer
    (episode,) = roll_out(Script(["One.", "Two.", "Three.", "Four."]), tmp_path, interleaved)
    agent = replace(Agent.from_settings(AgentSettings()), sampling=Sampling())
    samples = make_batch([tokenized(episode, agent, renderer, 1000)]).all_samples
    learned = [renderer.decode([sample.tokens.ids[at] for at in sample.targets]) for sample in samples]
    assert learned == ["One.<|im_end|>Three.", "Two.<|im_end|>Four."]
