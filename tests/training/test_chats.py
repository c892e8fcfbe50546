"""SFT on chat files, against transformers' own rendering and a plain calculation of the loss."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

from tests.docs.pages import blocks
from tests.envs.test_chats import LOW, TOOLS, TOP, assistant, call, saved, user
from tests.games import run_episodes, spec
from tests.quick_runs import quick
from tests.tiny_models import CHATML, byte_tokenizer
from tests.tool_games import FUNCTION_CALLS, JSON_CALLS, OWN_CALLS
from worldloop import Ending, UsageError, evaluate, load_recipe, train
from worldloop.models.renderer import ChatRenderer
from worldloop.rollout.scripted import SCRIPTED
from worldloop.runs.folder import RunFolder
from worldloop.training.batch import make_batch
from worldloop.training.chats import tokenized_chat

# Like SmolLM2's, it has a system prompt of its own. It marks the assistant's tokens for transformers.
MARKED = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content | trim }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TALK = [user("One?"), assistant("It is abc. "), user("Two?"), user("Well?"), assistant("Déjà vu.")]


@pytest.fixture(autouse=True)
def _own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def renderer_of(template):
    tokenizer = byte_tokenizer(template)
    return ChatRenderer(tokenizer, transformers.LlamaConfig(), tokenizer.encode("<|vision_end|>"))


def tokenized_row(folder, row, renderer, limit=10_000):
    (episode,) = run_episodes(SCRIPTED["expert"], spec("chats", data=saved(folder, [row])))
    return tokenized_chat(episode, renderer, limit)


def trained(folder, row, renderer):
    """The ids of each sequence that the learner gets, and those of them that have a loss."""
    samples = make_batch([tokenized_row(folder, row, renderer)]).all_samples
    return [(list(one.tokens.ids), [one.tokens.ids[at] for at in one.targets]) for one in samples]


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_the_ids_and_the_loss_mask_are_those_of_transformers(tmp_path, system):
    renderer = renderer_of(MARKED)
    expected = renderer.tokenizer.apply_chat_template(system + TALK, return_assistant_tokens_mask=True)
    (sample,) = make_batch([tokenized_row(tmp_path, {"messages": system + TALK}, renderer)]).all_samples
    assert list(sample.tokens.ids) == expected.input_ids[:-1]  # The newline after the last reply predicts nothing.
    assert sample.targets.tolist() == [at for at, has_loss in enumerate(expected.assistant_masks) if has_loss]


@pytest.mark.parametrize("template", [JSON_CALLS, FUNCTION_CALLS, OWN_CALLS], ids=["json", "function", "own"])
@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools", "no tools"])
def test_calls_and_results_take_the_templates_own_form(tmp_path, template, tools):
    renderer, calls = (
        renderer_of(template),
        [{"function": {"name": "open", "arguments": one}} for one in (TOP, LOW)],
    )
    results = [{"role": "tool", "name": "open", "content": text} for text in ("dust", "key")]
    messages = [user("Go."), assistant("Both.", tool_calls=calls), *results, user("Well?"), assistant("A key.")]
    ((ids, learned),) = trained(tmp_path, {"messages": messages, "tools": tools}, renderer)
    assert ids == renderer.tokenizer.apply_chat_template(messages, tools=tools).input_ids[:-1]
    text = renderer.tokenizer.decode(learned)
    assert text.startswith("Both.\n") and text.endswith("|>A key.<|im_end|>") and "low" in text and "dust" not in text


def test_a_template_without_tools_loses_no_call(tmp_path):
    renderer, row = renderer_of(CHATML), {"messages": [user("Go."), assistant(None, tool_calls=[call("a", LOW)])]}
    ((ids, learned),) = trained(tmp_path, row | {"tools": TOOLS}, renderer)
    assert "Opens a drawer." in renderer.tokenizer.decode(ids)
    written = '<tool_call>{"name": "open", "arguments": {"drawer": "low"}}</tool_call><|im_end|>'
    assert renderer.tokenizer.decode(learned) == written


def test_images_give_the_ids_of_the_processor(tmp_path, network):
    renderer, image = network("qwen2_5_vl", fast=False).renderer, {"type": "image"}
    one, two = ({"type": "text", "text": text} for text in ("One.", "Two."))
    messages = [user([image, one]), assistant("A"), user([two]), assistant("B"), user([two, image]), assistant("C")]
    ((ids, learned),) = trained(tmp_path, {"messages": messages, "images": ["red.png", "blue.png"]}, renderer)
    images = [Image.open(tmp_path / name) for name in ("red.png", "blue.png")]
    expected = renderer.processor(text=[renderer.processor.apply_chat_template(messages)], images=[images])
    assert ids == list(expected.input_ids[0][:-1])
    assert renderer.tokenizer.decode(learned) == "A<|im_end|>B<|im_end|>C<|im_end|>"


@pytest.mark.parametrize(
    ("prefill", "reply"),
    [("", "<think>\nHm.\n</think>\n\nB"), ("<think>\n", "Hm.\n</think>\n\nB"), ("<think>\n\n</think>\n\n", "B")],
)
def test_reasoning_that_a_template_drops_is_learned_in_the_context_of_inference(tmp_path, prefill, reply):
    renderer = renderer_of(CHATML.replace("assistant\n{% endif %}", f"assistant\n{prefill}{{% endif %}}"))
    messages = [user("A"), assistant("<think>\nHm.\n</think>\n\nB")] * 2
    sequences, tokenizer = trained(tmp_path, {"messages": messages}, renderer), renderer.tokenizer
    for count, (ids, learned) in zip((1, 3), sequences, strict=True):
        assert ids == tokenizer.apply_chat_template(messages[:count], add_generation_prompt=True).input_ids + learned
        assert tokenizer.decode(learned) == reply + "<|im_end|>"


def test_a_long_chat_is_truncated_and_one_with_no_room_is_named(tmp_path, caplog):
    renderer, row = renderer_of(CHATML), {"messages": TALK}
    ((ids, _),) = trained(tmp_path, row, renderer)
    cut = tokenized_row(tmp_path, row, renderer, len(ids) - 3)
    assert list(cut.turns[-1].reply.trace.tokens.ids) == ids[:-3]
    assert cut.ending is Ending.CONTEXT_LIMIT and [turn.reply.cut for turn in cut.turns] == [False, True]
    assert not tokenized_row(tmp_path, row, renderer, 5).turns and "chats.jsonl:1 is skipped" in caplog.text


def split_rows():
    """Training answers with capitals, and validation with digits, so that its loss rises as training goes on."""
    replies = {"train": "YES", "validation": "0123", "test": "YES"}
    return [
        {
            "messages": [user(f"{split} {n}?"), assistant(reply * (n + 1)), user("Sure?"), assistant(reply)],
            "split": split,
        }
        for split, reply in replies.items()
        for n in range(8 if split == "train" else 3)
    ]


def plain_loss(folder, rows):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        found = tokenizer.apply_chat_template(row["messages"], return_assistant_tokens_mask=True, return_tensors="pt")
        with torch.no_grad():
            logits = model(found.input_ids).logits[0, :-1, : len(tokenizer)]
        each = torch.nn.functional.cross_entropy(logits, found.input_ids[0, 1:], reduction="none")
        losses += each[found.assistant_masks[0, 1:].bool()].tolist()
    return sum(losses) / len(losses)


def test_a_run_logs_the_held_out_loss_keeps_the_lowest_and_resumes(tmp_path, tiny_folder, cli):
    model, out, rows = shutil.copytree(tiny_folder("llama"), tmp_path / "model"), tmp_path / "run", split_rows()
    byte_tokenizer(MARKED).save_pretrained(model)
    settings = [
        f"model={{name: {model}, lora: null, dtype: float32}}",
        "evaluation.every=2",
        "logging.keep_checkpoints=1",
    ]
    settings += ["stages=[{kind: sft, passes: 3, tasks_per_step: 4, lr: 1e-2}]"]
    data = f"envs.chats.options.data={saved(tmp_path, rows)}"
    code, table, progress = cli("train", "chats-smollm", data, *settings, "--out", out)
    assert code == 0, progress
    summary, metrics = RunFolder(out).summary(), RunFolder(out).metrics()
    assert summary["loss_before"] == pytest.approx(plain_loss(model, rows[-3:]), abs=1e-4)
    assert summary["loss_after"] == pytest.approx(plain_loss(out / "model", rows[-3:]), abs=1e-4)
    assert summary["loss_after"] < summary["loss_before"] - 1 and summary["success_after"] is None
    assert "loss (95%)" in table and f"{summary['loss_after']:.3f}" in table

    validations = {row["step"]: row["loss"] for row in metrics if row["kind"] == "validation"}
    assert validations[6] == pytest.approx(plain_loss(out / "model", rows[8:11]), abs=1e-4)
    assert f"step 6  sft validation  loss {validations[6]:.3f}" in progress
    assert summary["best_step"] == min(validations, key=validations.get) != 6
    assert RunFolder(out).checkpoints() == [summary["best_step"], 6]
    # Each pass learns "YES" 36 + 8 times, and 16 end tokens.
    assert sum(row["reply_tokens"] for row in metrics if row["kind"] == "train") == 3 * (3 * (36 + 8) + 16)

    moved = f"envs.chats.options.data={saved(tmp_path, rows, 'moved.jsonl')}"
    assert train(load_recipe(out / "recipe.yaml", [moved, "stages.sft.passes=4"]), out)["steps"] == 8
    with pytest.raises(UsageError, match="chats has no score for a model's own replies"):
        evaluate("chats", out)


def test_chats_are_a_warm_start_for_rl_on_another_environment(tmp_path):
    envs = "[{name: chats, options: {data: examples/chats.jsonl}}]"
    sft = f"{{kind: sft, steps: 2, tasks: 2, lr: 1e-2, envs: {envs}}}"
    stages = f"stages=[{sft}, {{kind: rl, steps: 1, tasks: 2, lr: 1e-12}}]"
    scoring = "evaluation={episodes: 2, untrained: true, greedy: false, every: 0, controls: false}"
    recipe = quick(
        stages, scoring, "envs=[{name: frozenlake, options: {tile: 8}}]", "agent={max_tokens: 2, temperature: 0.5}"
    )
    untrained, warm, last = (summary := train(recipe, tmp_path / "run"))["tests"]
    assert untrained["loss"] > warm["loss"] == pytest.approx(last["loss"], abs=1e-4)  # whatever RL's temperature is
    assert summary["metric"] == "success" and summary["loss_after"] == last["loss"]


@pytest.mark.parametrize(
    ("setting", "row", "cause"),
    [
        ("stages=[{kind: rl, steps: 1, lr: 1}]", {}, "stage rl is RL, and chats has replies to imitate but no reward"),
        ("stages.sft.teacher=self", {}, "remove teacher and expert_share from stage sft"),
        ("agent.max_context=90", {"system": "Long. " * 20}, r"chats\.jsonl:15: the context has \d+ tokens"),
        ("seed=0", {"images": ["red.png"]}, r"chats\.jsonl:15: the chat has images, and this model reads only text"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_the_first_step(tmp_path, tiny_folder, setting, row, cause):
    data = saved(tmp_path, [*split_rows(), {"messages": TALK} | row])
    overrides = [f"model.name={tiny_folder('llama')}", "model.fast=false", f"envs.chats.options.data={data}", setting]
    with pytest.raises(UsageError, match=cause):
        train(load_recipe("chats-smollm", overrides), tmp_path / "run")


def test_the_guides_recipes_and_rows_load(tmp_path):
    for block in blocks("docs/chats.md", "yaml"):
        (tmp_path / "mine.yaml").write_text(block)
        assert load_recipe(tmp_path / "mine.yaml").stages[0].kind == "sft"
    rows = [json.loads(line.replace("bell.png", "red.png")) for line in blocks("docs/chats.md", "json")[0].splitlines()]
    trl, sharegpt = run_episodes(SCRIPTED["expert"], spec("chats", data=saved(tmp_path, rows)), seeds=(0, 1))
    assert trl.chat.messages == sharegpt.chat.messages and trl.turns[0].observation.images
