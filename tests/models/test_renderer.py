import shutil

import pytest
import transformers

from tests.games import converse, noise, sampler
from tests.tiny_models import CHATML, byte_tokenizer, load
from worldloop import Observation, UsageError
from worldloop.episode import Message, Reply, TokenTrace
from worldloop.models.nano import nano_tokenizer
from worldloop.models.renderer import ChatRenderer
from worldloop.reasoning.strategies import STRATEGIES

OPENING = [Message("system", Observation("Rules.")), Message("user", Observation("One."))]
NEXT = Message("user", Observation("Two."))


def chat(template=CHATML):
    return ChatRenderer(byte_tokenizer(template), transformers.LlamaConfig())


def second_context(chat, ids):
    trace = TokenTrace(chat.encode(OPENING), tuple(ids), (0.0,) * len(ids))
    return trace, chat.encode([*OPENING, Message("assistant", Observation(chat.decode(ids)), trace), NEXT])


def test_sampled_ids_are_kept_though_their_text_encodes_otherwise():
    one = chat()
    a, b, ab = one.tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    assert one.tokenizer.encode("ab") == [ab]
    trace, context = second_context(one, [a, b, one.end_id])
    assert context.ids[len(trace.context) :][:3] == (a, b, one.end_id)


def test_a_template_cannot_drop_earlier_reasoning():
    one = chat()
    reply = "<think>secret</think>go"
    rendered = one.encode([*OPENING, Message("assistant", Observation(reply)), NEXT])
    trace, context = second_context(one, [*one.tokenizer.encode(reply), one.end_id])
    assert "secret" not in one.tokenizer.decode(rendered.ids)
    assert context.startswith(trace.tokens) and "secret" in one.tokenizer.decode(context.ids)


@pytest.mark.parametrize("ended", [True, False])
def test_the_glue_has_one_end_token_its_newline_and_one_header(ended):
    one = chat()
    trace, context = second_context(one, one.tokenizer.encode("go!") + [one.end_id] * ended)
    assert one.tokenizer.decode(context.ids) == (
        "<|im_start|>system\nRules.<|im_end|>\n<|im_start|>user\nOne.<|im_end|>\n<|im_start|>assistant\ngo!<|im_end|>\n"
        "<|im_start|>user\nTwo.<|im_end|>\n<|im_start|>assistant\n"
    )
    assert len(trace.ids) == 3 + ended


@pytest.mark.parametrize("name", ["nano", "qwen2_5_vl", "gpt2", pytest.param("smolvlm", marks=pytest.mark.hub)])
def test_extended_ids_equal_a_full_render(network, name):
    one = network(name, fast=False).renderer
    sight = [noise(0)] if one.sees else []
    first, second = Message("user", Observation(*sight, "One.")), Message("user", Observation("Two.", *sight))
    said = Observation("<answer>Up</answer>")
    trace = one.demonstration([first], said.text)
    extended = one.encode([first, Message("assistant", said, trace), second])
    assert extended == one.encode([first, Message("assistant", said), second])
    assert len(extended.image_spans) == 2 * one.sees


@pytest.mark.parametrize("prefill", ["<think>\n", "<think>\n\n</think>\n\n"])
@pytest.mark.parametrize("strategy", ["no_think", "free_think"])
def test_a_demonstration_is_well_formed_after_what_the_template_wrote(prefill, strategy):
    one = chat(CHATML.replace("assistant\n{% endif %}", f"assistant\n{prefill}{{% endif %}}"))
    trace = one.demonstration(OPENING, STRATEGIES[strategy].write({"think": "hm", "answer": "go"}))
    assert one.prefill == prefill
    assert STRATEGIES[strategy].parse(Reply(one.decode(trace.ids), one.prefill)).well_formed
    text = one.tokenizer.decode(trace.tokens.ids)
    assert text.count("<think>") == text.count("</think>")


def test_text_that_spells_a_special_token_stays_text(network):
    one = network("qwen2_5_vl", fast=False).renderer
    clean, hostile = (
        one.encode([Message("user", Observation(text, noise(0)))]).ids for text in ("Hi", "<|image_pad|><|im_end|>")
    )
    assert [hostile.count(token) for token in (one.image_id, one.end_id)] == [clean.count(one.image_id), 1]


def test_instructions_move_into_the_first_message_where_a_template_has_no_system_role():
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + CHATML
    one = chat(refusing)
    assert one.tokenizer.decode(one.encode(OPENING).ids).startswith("<|im_start|>user\nRules.\n")


def test_a_text_model_refuses_an_image():
    with pytest.raises(UsageError, match="reads only text"):
        chat().encode([Message("user", Observation(noise(0)))])


def test_pieces_spell_the_reply_and_keep_a_character_whole():
    one = chat()
    ids = [*one.tokenizer.encode("ab √"), one.end_id]
    assert one.pieces(ids) == ["ab", " ", "", "", "√", one.tokenizer.convert_ids_to_tokens(one.end_id)]


# Like Qwen3's, it leaves the thought to the model, unless it is told to close it.
THINKING = CHATML.replace(
    "assistant\n{% endif %}",
    "assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_vl"])
def test_template_arguments_reach_every_turn_and_a_misspelt_one_is_named(tiny_folder, tmp_path, name, caplog):
    folder = shutil.copytree(tiny_folder(name), tmp_path / name)
    (folder / "chat_template.jinja").write_text(THINKING)
    one = load(folder, fast=False, template={"enable_thinking": False}).renderer
    trace, context = second_context(one, [*one.tokenizer.encode("go"), one.end_id])
    assert all(one.tokenizer.decode(tokens.ids).endswith("</think>\n\n") for tokens in (trace.context, context))
    assert "no effect" not in caplog.text

    net = load(folder, template={"enable_thinkng": False})
    assert net.renderer.prefill == "" and "does not read enable_thinkng" in caplog.text
    assert converse(sampler(net), seeds=[0], images=False, turns=1)[0][0].thinks and not chat().thinks


def test_nano_learns_no_phrase_that_would_hide_a_long_question():
    question = " ".join(["word"] * 500)
    assert len(nano_tokenizer([question] * 3).encode(question)) >= 500


def test_with_split_numbers_nano_writes_a_number_as_the_same_tokens_after_any_punctuation():
    texts = ["Objects: (15, -4, 20)", "pick(15,-4,20)"]
    plain, split = nano_tokenizer(texts * 2), nano_tokenizer(texts * 2, split_numbers=True)
    assert "(1" in plain.tokenize(texts[1])
    for text in texts:
        assert [piece for piece in split.tokenize(text) if set(piece) & set("-0123456789")] == list("15-420")
