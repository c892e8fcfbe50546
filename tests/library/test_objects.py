"""`train`, `evaluate` and `sweep` with Python objects in place of names."""

import asyncio
import random
import threading

import datasets
import gymnasium
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import worldloop
from tests.docs.pages import blocks
from tests.tiny_models import SMOLVLM
from worldloop import Env, Observation, Step, UsageError, Watcher

QUICK = {
    "agent": {"max_tokens": 3, "temperature": 1.0},
    "stages": [{"kind": "rl", "steps": 2, "tasks_per_step": 2, "group_size": 2, "lr": 1e-2, "algorithm": "grpo"}],
    "evaluation": {"episodes": 2, "greedy": False, "every": 0, "controls": False},
}


@pytest.fixture(autouse=True)
def _own_table_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "tables")


def noise_env():
    """A class that no other process could import."""

    class Noise(Env):
        instructions, max_turns, strategy = "Say anything.", 1, "raw"
        blocking = False  # On threads, timing would decide the batches, and so the last bits of the weights.

        def __init__(self, scale=lambda: 1.0):
            self.scale = scale

        def reset(self, seed):
            return Observation(f"Task {seed % 5}.")

        def step(self, action):
            return Step(Observation(), self.scale() * random.Random(action).random(), terminated=True)

    return Noise


def loaded(folder, **arguments):
    sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    model = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return model.from_pretrained(folder, **arguments), transformers.AutoProcessor.from_pretrained(folder)


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=torch.arange(20)[None]).logits


def with_steps(steps):
    return QUICK | {"stages": [QUICK["stages"][0] | {"steps": steps}]}


def test_a_loaded_model_ends_as_the_same_run_by_name_does_and_is_otherwise_as_it_was(tmp_path, tiny_folder):
    model, tokenizer = loaded(tiny_folder("llama"))
    before, identities, modules = weights_of(model), list(map(id, model.parameters())), str(model)
    attributes = [set(vars(module)) for module in model.modules()]
    worldloop.train(QUICK, tmp_path / "object", model=model, processor=tokenizer, envs=noise_env())
    worldloop.train(QUICK, tmp_path / "name", model=tiny_folder("llama"), envs=noise_env())

    expected = load_file(tmp_path / "name/model/model.safetensors")
    # A product's rounding depends on where its weights lie in memory. A step moves each weight by about 1e-2.
    assert all(torch.allclose(weight, expected[name], atol=1e-3) for name, weight in model.named_parameters())
    assert not torch.equal(model.lm_head.weight, before["lm_head.weight"])
    assert list(map(id, model.parameters())) == identities and str(model) == modules
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert model.config._attn_implementation == "sdpa" and all(weight.grad is None for weight in model.parameters())
    assert model.generate(torch.tensor([[1, 2]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)


def test_a_models_type_and_frozen_layers_are_kept(tmp_path, tiny_folder):
    model, _ = loaded(tiny_folder("qwen2"), dtype=torch.bfloat16)
    model.model.layers[0].requires_grad_(False)
    before = weights_of(model)
    worldloop.train(QUICK, tmp_path, model=model, envs=noise_env())
    changed = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    assert any(".layers.1." in name for name in changed) and not any(".layers.0." in name for name in changed)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True}),
        ("qwen2_5_vl", {"target_modules": "all-linear"}),
    ],
)
def test_a_peft_model_trains_its_own_adapter_and_is_not_merged(tmp_path, tiny_folder, name, config):
    base, processor = loaded(tiny_folder(name))
    lora = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **config)
    model = peft.get_peft_model(base, lora, adapter_name="mine")
    before, untrained = weights_of(model), logits_of(model)
    worldloop.train(with_steps(0), tmp_path / "none", model=model, processor=processor, envs=noise_env())
    assert torch.allclose(logits_of(loaded(tmp_path / "none/model")[0]), untrained, atol=1e-4)

    worldloop.train(QUICK, tmp_path / "run", model=model, processor=processor, envs=noise_env())
    changed = [key for key, weight in model.named_parameters() if not torch.equal(weight, before[key])]
    assert changed and all(".lora_" in key for key in changed)
    assert torch.allclose(logits_of(loaded(tmp_path / "run/model")[0]), logits_of(model), atol=1e-4)
    assert not torch.allclose(logits_of(model), untrained, atol=1e-3)

    greedy = {"episodes": 3, "agent": {"temperature": 0, "max_tokens": 5}, "controls": False}
    results = [worldloop.evaluate(noise_env(), one, **greedy) for one in (model, tmp_path / "run")]
    of_object, of_run = ([episode.turns[0].reply.trace.ids for episode in one.episodes] for one in results)
    assert of_object == of_run


class Asks(Watcher):
    def __init__(self, **steps):
        self.steps = steps

    def row(self, row):
        for request, step in self.steps.items():
            if (row["kind"], row["step"]) == ("train", step):
                getattr(self, request)()


def test_a_watcher_stops_a_run_that_then_resumes_with_the_same_objects(tmp_path, tiny_folder):
    def train(out, model, **more):
        return worldloop.train(with_steps(4), tmp_path / out, model=model, envs=noise_env(), **more)

    unbroken, model, fresh, other = (loaded(tiny_folder("llama"))[0] for _ in range(4))
    train("unbroken", unbroken)
    assert train("run", model, watcher=Asks(save=1, stop=2)) == {"stopped": True, "steps": 2, "best_step": None}
    run = worldloop.Run(tmp_path / "run")
    assert [path.name for path in run.checkpoints] == ["step-000001", "step-000002"] and run.summary is None
    assert torch.equal(model.lm_head.weight, load_file(run.checkpoints[-1] / "policy.safetensors")["lm_head.weight"])

    other.lm_head.weight.data += 1
    with pytest.raises(UsageError, match="the model has other weights"):
        train("run", other)
    with pytest.raises(UsageError, match="object:Noise stands for an object that was passed from Python"):
        worldloop.train(tmp_path / "run/recipe.yaml", tmp_path / "run")
    for same in (model, fresh):
        assert train("run", same)["steps"] == 4
        assert torch.equal(logits_of(same), logits_of(unbroken))


def table(prompt, rows=30):
    return datasets.Dataset.from_list([{"prompt": prompt(f"Say {n}."), "n": n, "tags": [n, 1]} for n in range(rows)])


def test_rewards_in_trls_form_get_its_arguments_and_are_the_only_ones(tmp_path, tiny_folder):
    calls = []

    def seen(prompts, completions, completion_ids, n, image, **columns):
        calls.extend(zip(prompts, completions, completion_ids, n, image, columns["tags"], strict=True))
        return [float(len(ids)) for ids in completion_ids]

    async def odd_only(n, completions):
        return [2.0 if number % 2 else None for number in n]

    rows = table(lambda text: [{"role": "user", "content": text}])
    rows = rows.map(lambda row: {"image": Image.new("RGB", (32, 32), (row["n"], 0, 0)), "solution": "7"})
    episodes = []
    rewards = [seen, {"name": odd_only, "weight": 0.5}, lambda episode: episodes.append(episode) or 0.0]
    worldloop.train(QUICK, tmp_path, model=tiny_folder("qwen2_5_vl"), envs=[rows], rewards=rewards)

    processor = transformers.AutoProcessor.from_pretrained(tiny_folder("qwen2_5_vl"))
    assert len(calls) == len(episodes) == 12
    for prompt, completion, ids, n, image, tags in calls:
        assert prompt == rows[n]["prompt"] and tags == [n, 1] and image.getpixel((0, 0)) == (n, 0, 0)
        text = processor.decode(ids).removesuffix("<|im_end|>")
        assert completion == [{"role": "assistant", "content": text}]
    for episode in episodes:
        n, (turn,) = episode.reference.fields["n"], episode.turns
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": f"Say {n}."}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        assert list(turn.reply.trace.context.ids) == processor(text=[text], images=[[rows[n]["image"]]]).input_ids[0]

    scored = worldloop.evaluate(rows, tmp_path, rewards=rewards[:2], split="train", episodes=8, controls=False)
    for episode in scored.episodes:
        applies = {"odd_only": 1.0} if episode.reference.fields["n"] % 2 else {}
        assert episode.turns[0].rewards == {"task": 0.0, "seen": episode.length, **applies}
    assert len({episode.reference.fields["n"] % 2 for episode in scored.episodes}) == 2


def test_a_table_with_answers_is_checked_and_keeps_its_splits():
    rows = [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(9)]
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(rows[:6]), test=datasets.Dataset.from_list(rows[6:]))
    result = worldloop.evaluate(splits, "expert")
    assert result.scores.success_rate == 1 and {one.reference.answer for one in result.episodes} == {"7", "8", "9"}
    other = datasets.DatasetDict(train=splits["test"], test=splits["train"])
    assert worldloop.evaluate(other, "expert").scores.episodes == 6


def test_a_factory_and_objects_in_options_reach_a_worker_inside_an_event_loop():
    noise = noise_env()

    def make(scale):
        env = noise(scale)
        env.actions = ["a"]
        return env

    async def in_a_loop():
        return worldloop.evaluate(make, "random", episodes=2, options={"scale": lambda: 3.0}, workers=1)

    assert asyncio.run(in_a_loop()).scores.mean_reward == pytest.approx(3 * random.Random("a").random())
    lock = threading.Lock()
    with pytest.raises(UsageError, match="object:lambda cannot be sent to another process"):
        worldloop.evaluate(lambda: lock and noise(), "random", workers=1)


def test_a_sweep_takes_objects_in_other_processes_and_leaves_the_model_alone(tmp_path, tiny_folder):
    model, tokenizer = loaded(tiny_folder("llama"))
    before = logits_of(model)
    objects = {"model": model, "processor": tokenizer, "envs": noise_env(), "rewards": lambda episode: 1.0}
    arms = worldloop.sweep(QUICK, ["stages.rl.lr=1e-2,1e-3"], tmp_path, seeds=1, jobs=2, **objects)["arms"]
    assert [arm["name"] for arm in arms] == ["lr=1e-2", "lr=1e-3"] and torch.equal(logits_of(model), before)
    assert worldloop.Run(tmp_path / "arms/lr=1e-2/seed-0").metrics[-1]["reward_parts"]["lambda"] == 1


def test_a_table_of_chats_is_fine_tuned_on_as_it_is(tmp_path, tiny_folder):
    rows = [
        {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "No."}]} for n in range(30)
    ]
    recipe = {"stages": [{"kind": "sft", "steps": 2, "tasks_per_step": 2, "lr": 1e-2}], "evaluation": {"every": 0}}
    summary = worldloop.train(recipe, tmp_path, model=tiny_folder("llama"), envs=[datasets.Dataset.from_list(rows)])
    assert summary["loss_after"] < summary["loss_before"]
    assert {(row["metric"], row["well_formed"]) for row in worldloop.Run(tmp_path).metrics} == {("loss", None)}


def test_a_watcher_can_stop_a_run_at_its_first_test_and_a_constant_has_no_ids(tmp_path, tiny_folder, caplog):
    class Stops(Watcher):
        def row(self, row):
            self.stop()

    assert worldloop.train(QUICK, tmp_path, model=tiny_folder("llama"), envs=noise_env(), watcher=Stops())["steps"] == 0
    rows, short = table(str).add_column("answer", ["7"] * 30), {"max_tokens": 2}
    scored = worldloop.evaluate(
        rows, tiny_folder("llama"), rewards=lambda **given: [len(given["completion_ids"][0])], agent=short
    )
    assert "constant" not in scored.controls and "reads completion_ids" in caplog.text


def needs_a_column(completions, solutoin, **columns):
    return [0.0] * len(completions)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda _: {"model": torch.nn.Linear(1, 1)}, "it is of the type Linear"),
        (lambda _: {"model": 3}, "it is of the type int"),
        (lambda model: {"model": model, "processor": object()}, "must be a tokenizer"),
        (lambda model: {"model": model.requires_grad_(False)}, "all the model's weights are frozen"),
        (lambda model: {"model": {"name": model, "lora": {"rank": 2}}}, "adds no adapter to your model"),
        (lambda model: {"model": peft.get_peft_model(model, peft.LoraConfig(use_dora=True))}, "leave use_dora out"),
        (lambda model: {"model": peft.get_peft_model(model, peft.LoraConfig()).get_base_model()}, "adapter inside"),
        (lambda _: {"processor": object()}, "goes with a loaded model"),
        (lambda _: {"envs": noise_env()()}, "pass the class Noise"),
        (lambda _: {"watcher": Asks}, "watcher must be an instance"),
        (lambda _: {"envs": [[{"question": "a"}]]}, "Dataset.from_list"),
        (lambda _: {"envs": "chats.jsonl"}, "option data of dataset or chats"),
        (lambda _: {"envs": lambda: gymnasium.make("Pendulum-v1")}, "as gym:Pendulum-v1"),
        (lambda _: {"envs": dict}, "must be a subclass of worldloop.Env, or a function"),
        (lambda _: {"envs": lambda: 3}, "must return a worldloop.Env, and not int"),
        (lambda _: {"envs": lambda size: 3}, "missing a required argument: 'size'"),
        (lambda _: {"envs": table(str).to_iterable_dataset()}, "not a IterableDataset"),
        (lambda _: {"rewards": [lambda one, two: 0]}, r"must be a function that takes \(episode\)"),
        (lambda model: {"rewards": [model]}, "is a model; pass a function"),
        (lambda _: {"rewards": [object()]}, "must be a function of an episode"),
        (lambda _: {"rewards": [lambda completions: 1.0]}, "must return a list"),
        (
            lambda _: {"envs": table(str).rename_column("n", "solution"), "rewards": needs_a_column},
            'takes "solutoin", and the tasks have no such column; did you mean "solution"',
        ),
    ],
)
def test_a_wrong_object_is_refused_before_the_first_step(tmp_path, tiny_folder, arguments, message):
    wrong = arguments(loaded(tiny_folder("llama"))[0])
    with pytest.raises(UsageError, match=message):
        worldloop.train(QUICK, tmp_path, **{"model": tiny_folder("llama"), "envs": noise_env(), **wrong})
    assert not [*tmp_path.glob("checkpoints/step-*")]


def test_the_ported_trl_script_trains_its_model(tmp_path, tiny_folder, monkeypatch):
    (script,), (diff,) = (blocks("docs/trl.md", language) for language in ("python", "diff"))
    assert script.endswith("".join(line[1:] for line in diff.splitlines(True) if line.startswith("+")))
    monkeypatch.chdir(tmp_path)
    exec(script.replace(SMOLVLM, str(tiny_folder("qwen2_5_vl"))), names := {})
    rows = [row for row in worldloop.Run("runs/colour").metrics if row["kind"] == "train"]
    assert len(rows) == 8 and rows[0]["reward_parts"].keys() == {"task", "correct", "brief"}
    assert rows[0]["reward_parts"]["brief"] == pytest.approx(-0.05 * rows[0]["reply_tokens"] / 8)
    assert any(weight.any() for name, weight in names["model"].named_parameters() if ".lora_B." in name)
