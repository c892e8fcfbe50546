"""The layouts of public datasets, with rows of our own, and what is never dropped or misread in silence."""

import asyncio
import base64
import csv
import json
import shutil
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from tests.envs.qa.test_dataset import _own_cache, encoded, jsonl, numbered  # noqa: F401
from tests.scripted_server import MODEL, ScriptedServer
from worldloop import Observation, UsageError, evaluate
from worldloop.envs.qa.dataset import Dataset


def png(width):
    """The tests tell images apart by their width."""
    return encoded(Image.new("RGB", (width, 1)))


def embedded(width):
    return {"bytes": png(width), "path": None}


def save(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=2).encode())
    return path


def parquet(rows):
    datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
    return "rows.parquet"


def delimited(name, rows):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter="\t" if name.endswith("tsv") else ",")
        writer.writeheader()
        writer.writerows(rows)
    return name


def opened(table, use, **options):
    async def run():
        async with Dataset.prepare({"test": table, **options}, None) as make:
            return await use(make())

    return asyncio.run(run())


def played(table, **options):
    """For each row in the file's order: the parts of each message, and the expert's answer, which must be right."""

    async def use(env):
        rows = []
        for seed in range(len(env.table.digests)):
            asked = env.reset(seed)
            contents = [*(message.content for message in env.history), asked]
            rows.append((*([getattr(part, "width", part) for part in one.parts] for one in contents), env.expert()))
            assert (await env.step(env.expert())).success == env.reference.checked
        return rows

    return opened(table, use, **options)


def rewarded(table, replies, seed=0, **options):
    async def use(env):
        env.reset(seed)
        return [reply for reply in replies if (await env.step(reply)).success]

    return opened(table, use, **options)


def chat(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[at % 2], text), strict=True)) for at, text in enumerate(texts)]


def sharegpt(*texts):
    return chat(*texts, roles=("human", "gpt"), keys=("from", "value"))


def test_trl(tmp_path):
    parts = [{"type": "text", "text": "Cups in"}, {"type": "image", "text": None}]
    vision = {"prompt": chat(parts), "completion": chat([{"type": "text", "text": "2"}], roles=["assistant"])}
    assert played(parquet([vision | {"images": [embedded(3)]}])) == [(["Cups in", 3], "2")]
    inline = [{"type": "image_url", "image_url": {"url": save("a.png", png(4))}}, {"type": "text", "text": "Jugs?"}]
    rows = [
        {"prompt": "The sea is", "completion": " grey"},
        {"prompt": chat("Half of 8?"), "solution": r"It is \boxed{4}."},
        {"messages": chat(inline, "5")},
    ]
    assert played(jsonl(tmp_path / "a.jsonl", rows)) == [
        (["The sea is"], "grey"),
        (["Half of 8?"], "4"),
        ([4, "Jugs?"], "5"),
    ]


def test_verl(caplog):
    row = {
        "data_source": "walls",
        "prompt": chat("<image>Find x."),
        "images": [embedded(2)],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "48"},
        "extra_info": {"split": "train", "index": 0},
    }
    assert played(parquet([row])) == [([2, "Find x."], "48")] and "WARNING" not in caplog.text


def test_system_messages_and_earlier_turns_reach_the_model(tmp_path):
    rows = [
        {"prompt": [{"role": "system", "content": "Use ells."}, *chat("Rope?")], "answer": 4},
        {"conversations": sharegpt("Rod?", "3", "Two rods?", "6"), "system": "Use spans."},
        {"question": "Cord?", "answer": 4},
    ]
    seen = {}

    def reply(request):
        system, *rest = (message["content"] for message in request["messages"])
        seen[tuple(rest)] = system.partition("Answer the question")[0].strip()
        return "4"

    with ScriptedServer(reply) as server:
        evaluate("dataset", MODEL, base_url=server.url, options={"test": jsonl(tmp_path / "a.jsonl", rows)})
    assert seen == {("Rope?",): "Use ells.", ("Rod?", "3", "Two rods?"): "Use spans.", ("Cord?",): ""}


def test_llava_and_sharegpt():
    save("set/part/a.png", png(5))
    rows = [
        {"id": "1", "image": "part/a.png", "conversations": sharegpt("<image>\nCups?", "2")},
        {"id": "2", "image": "part/a.png", "conversations": sharegpt("Jugs?\n<image>", "1", "Its colour?", "Red")},
        {"id": "3", "conversations": sharegpt("Half of 6?", "6 / 2 = 3.\nAnswer: 3\nAsk me another.")},
    ]
    expected = [([5, "Cups?"], "2"), (["Jugs?", 5], ["1"], ["Its colour?"], "Red"), (["Half of 6?"], "3")]
    assert played(save("set/rows.json", rows)) == expected


def test_mathvista(caplog):
    save("images/1.jpg", png(2))
    usual = {"image": "images/1.jpg", "choices": None, "unit": None, "answer_type": "text", "metadata": {"grade": "x"}}
    rows = [
        usual | {"pid": "1", "question": "Mass?", "unit": "g", "answer": "250"},
        usual | {"pid": "2", "question": "Angle?", "choices": ["30°", "45°"], "answer": "45°"},
        usual | {"pid": "3", "question": "Which?", "choices": ["(b)", "(a)"], "answer": "(b)"},
        usual | {"pid": "4", "question": "Type?", "choices": ["O", "A", "B"], "answer": "A"},
    ]
    found = played(save("testmini.json", {row["pid"]: row for row in rows}))
    assert [answer for _, answer in found] == ["250", "B", "A", "B"] and found[1][0] == [2, "Angle?\nA. 30°\nB. 45°"]
    assert "is not shown: unit." in caplog.text and "choice_answers" not in caplog.text
    table = parquet([row | {"decoded_image": embedded(2), "query": "Hint: ..."} for row in rows])
    assert played(table) == found and played(table, columns={"context": "unit"})[0] == ([2, "Unit: g\nMass?"], "250")


def test_mmmu(caplog):
    usual = {"id": "x", "explanation": "", "image_1": embedded(1), "image_2": None, "img_type": "['Plots']"}
    usual |= {"topic_difficulty": "Easy", "question_type": "multiple-choice", "subfield": "Optics"}
    rows = [
        usual
        | {"question": "Like <image 1>?", "options": "['<image 2>', 'None']", "answer": "A", "image_2": embedded(2)},
        usual | {"question": "<image 1> Focus?", "options": "['B', 'A']", "answer": "A"},
        usual | {"question": "<image 1> Ratio?", "options": "[]", "answer": "['7/4', '1.75']"},
    ]
    expected = [(["Like", 1, "?\nA.", 2, "B. None"], "A"), ([1, "Focus?\nA. B\nB. A"], "A"), ([1, "Ratio?"], "7/4")]
    assert played(parquet(rows)) == expected and "WARNING" not in caplog.text


def test_vlmevalkit(caplog):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (200, 200, 3), np.uint8))
    small, large = (base64.b64encode(content).decode() for content in (png(3), encoded(noise)))
    usual = {"hint": "", "A": "B", "B": "A", "C": "", "answer": "A", "l2-category": "x", "split": "dev"}
    rows = [
        {"index": 1000007, "question": "Before?", "image": 7} | usual,
        {"index": 7, "question": "Own?", "image": small} | usual | {"hint": "Look left."},
        {"index": 8, "question": "Both?", "image": str([large, small])} | usual,
    ]
    table, choices = delimited("bench.tsv", rows), "\nA. B\nB. A"
    expected = [([3, "Before?" + choices], "A"), ([3, "Own?" + choices], "A"), ([200, 3, "Both?" + choices], "A")]
    assert played(table) == expected and "is not shown: hint." in caplog.text
    assert played(table, columns={"context": ["hint"]})[1][0] == [3, "Hint: Look left.\nOwn?" + choices]
    with pytest.raises(UsageError, match=r"gone\.tsv:2 .*missing"):
        played(delimited("gone.tsv", rows[:1]))


def test_vqav2():
    said = ["mug"] * 3 + ["cup"] * 6 + ["hat"]
    answers = [{"answer": one, "answer_confidence": "yes", "answer_id": at} for at, one in enumerate(said)]
    row = {"question_type": "what", "multiple_choice_answer": "cup", "answers": answers, "image_id": 1}
    table = parquet([row | {"answer_type": "other", "question_id": 1, "question": "What?", "image": embedded(2)}])
    assert played(table) == [([2, "What?"], "cup")] and rewarded(table, ["cup", "mug", "hat", "yes"]) == ["cup", "mug"]


def test_chartqa(tmp_path):
    save("test/png/81.png", png(6))
    original = save("test/test_human.json", [{"imgname": "81.png", "query": "Peak?", "label": "2011"}])
    hub = parquet([{"image": embedded(6), "query": "Peak?", "label": ["2011"], "human_or_machine": 0}])
    assert played(original) == played(hub) == [([6, "Peak?"], "2011")]
    rows = [{"query": f"{check}?", "label": "2011", "check": check} for check in ("", "exact")]
    table = jsonl(tmp_path / "a.jsonl", rows)
    found = [rewarded(table, ["1998", "2,011"], seed, tolerance=0.05) for seed in (0, 1)]
    assert found == [["1998", "2,011"], ["2,011"]]


def test_boxes_in_either_form(tmp_path):
    table = jsonl(tmp_path / "a.jsonl", [{"question": "Cup?", "bbox": [10, 20, 30, 40]}])
    assert played(table)[0][1] == "[10, 20, 30, 40]" and played(table, box_format="xywh")[0][1] == "[10, 20, 40, 60]"
    for box in ([50, 50, 10, 10], {"x": 50, "y": 50, "width": 60, "height": 60}):
        with pytest.raises(UsageError, match="set box_format to xywh"):
            played(jsonl(tmp_path / "b.jsonl", [{"question": "Cup?", "bbox": box}]))
        assert played("b.jsonl", box_format="xywh")[0][1].startswith("[50, 50, ")


@pytest.mark.parametrize("box", ["[10, 20, 30, 40]", "<answer>[10,20,30,40]</answer>", "[[10, 20, 30, 40.0]]"])
def test_a_box_written_as_an_answer_is_not_compared_as_text(tmp_path, box):
    table = jsonl(tmp_path / "a.jsonl", [{"question": "Cup?", "answer": box}])
    with pytest.raises(UsageError, match="may be a box"):
        played(table)
    assert rewarded(table, ["[11, 20, 30, 41]", "[0, 0, 9, 9]"], check="overlap") == ["[11, 20, 30, 41]"]


@pytest.mark.parametrize(
    "answer",
    [
        {"target": ["Elm Quay", "Elm"]},
        {"text": ["Elm Quay", "Elm"], "answer_start": [3, 9]},
        {"value": "Elm Quay", "aliases": ["Elm"], "type": "place"},
        '{"target": ["Elm Quay", "Elm"]}',
        "['Elm Quay' 'Elm']",
    ],
)
def test_answers_are_found_inside_an_object_or_a_printed_list(tmp_path, answer):
    table = jsonl(tmp_path / "a.jsonl", [{"question": "Where?", "answer": answer}])
    assert rewarded(table, ["Elm Quay", "elm", "3", "place", json.dumps(answer)]) == ["Elm Quay", "elm"]


@pytest.mark.parametrize(
    "answer", [{"target": 24, "numbers": [3, 8]}, "?", "Half of the 48 clips is 24. So she sold that many in May."]
)
def test_a_cell_that_is_no_key_rewards_nothing_and_is_named(tmp_path, caplog, answer):
    table = jsonl(tmp_path / "a.jsonl", [{"question": "How?", "answer": answer}])
    assert rewarded(table, ["24", played(table)[0][1]]) == []
    assert caplog.text.count("a.jsonl:1") == caplog.text.count("so its reply is not checked") == 2


def test_an_answer_that_is_both_a_letter_and_a_choices_text_is_named_unless_an_option_decides(tmp_path, caplog):
    table = jsonl(tmp_path / "a.jsonl", [{"question": "Type?", "choices": ["O", "A", "B"], "answer": "A"}])
    assert [played(table, choice_answers=way)[0][1] for way in ("letter", "text")] == [
        "A",
        "B",
    ] and "WARNING" not in caplog.text
    assert played(table)[0][1] == "B" and "set choice_answers" in caplog.text


def test_a_choice_that_is_listed_twice_is_right_both_times(tmp_path):
    table = jsonl(tmp_path / "a.jsonl", [{"question": "Side?", "choices": ["4", "6", "6"], "answer": "6"}])
    assert rewarded(table, ["A", "B", "C", "6"]) == ["B", "C", "6"]


def test_what_the_prompt_leaves_out_is_named_each_time(tmp_path, caplog):
    frames = [Image.new("L", (1, 1), shade) for shade in (0, 255)]
    save("a.gif", encoded(frames[0], "GIF", save_all=True, append_images=frames[1:]))
    rows = numbered(2, image="a.gif", story="")
    table = jsonl(tmp_path / "a.jsonl", [rows[0], rows[1] | {"story": "Ann left."}])
    assert played(table) == played(table)
    assert caplog.text.count("is not shown: story.") == 2 and caplog.text.count("only the first is shown") == 4
    caplog.clear()
    assert played(table, columns={"context": None}) and "story" not in caplog.text


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (chat([{"type": "file", "file": "a.pdf"}, {"type": "text", "text": "Who?"}]), "not text, an image, video"),
        ([*chat("Who?"), {"role": "tool", "content": "Ann"}], "not the system's, the user's or the assistant's"),
        (chat("Who?", "It is"), "ends with the assistant's message"),
    ],
)
def test_a_prompt_that_cannot_be_shown_whole_is_a_bad_row(tmp_path, prompt, message):
    with pytest.raises(UsageError, match=message):
        played(jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "answer": "Ann"}]))


@pytest.mark.parametrize(("kind", "white"), [("<u2", 65535), (">u2", 65535), ("<i4", 65535), ("<f4", 1)])
def test_an_observation_scales_an_image_of_more_than_eight_bits(kind, white):
    image = Image.fromarray((np.array([[0, 0.2, 1]]) * white).astype(kind))
    assert np.asarray(Observation(image).images[0])[0, :, 0].tolist() == [0, 51, 255]


def test_half_an_emoji_is_replaced_in_every_cell(tmp_path):
    half = "x\ud83d"
    row = {"question": half, "choices": [half, "y"], "answer": half, "category": half, "note": [half]}

    async def use(env):
        return env.reset(0).text, env.reference.category, env.reference.fields["note"]

    assert opened(jsonl(tmp_path / "a.jsonl", [row]), use) == ("x?\nA. x?\nB. y", "x?", ["x?"])


def test_the_content_digest_follows_content_and_not_path_format_or_order(tmp_path):
    async def digest(env):
        return env.content_digest

    save("one/a.png", png(1)), save("one/b.png", png(2))
    rows = [{"question": f"Q{n}", "choices": "x|y", "answer": "A", "image": "a.png"} for n in range(2)]
    first = opened(jsonl(tmp_path / "one/a.jsonl", rows), digest)
    shutil.copytree("one", "two")
    other_form = [row | {"choices": ["x", "y"], "answer": "x", "image": embedded(1)} for row in rows]
    same = ["one/a.jsonl", "two/a.jsonl", delimited("two/a.csv", rows[::-1]), parquet(other_form)]
    assert {opened(table, digest) for table in same} == {first}
    changes = [{"question": "R"}, {"choices": "x|z"}, {"answer": "B"}, {"image": "b.png"}]
    changed = [jsonl(tmp_path / f"one/{n}.jsonl", [rows[0], rows[1] | one]) for n, one in enumerate(changes)]
    assert len({first, *(opened(table, digest) for table in changed)}) == 5


def test_a_tasks_row_is_named_by_its_line_past_skipped_rows():
    async def names(env):
        return [env.row_name(seed) for seed in (0, 1)]

    save("a.csv", b'question,answer\n"One\nor two?",1\nBad?,\nThree?,3\n')
    assert opened("a.csv", names, skip_bad_rows=True) == ["a.csv:2", "a.csv:5"]
    assert [name[-8:] for name in opened(save("a.json", {"data": numbered(2)}), names)] == [", item 1", ", item 2"]


def test_only_a_table_of_formulas_needs_math_verify(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    assert rewarded(jsonl(tmp_path / "a.jsonl", numbered(3)), ["2.0", "1 + 1"], seed=2) == ["2.0"]
    with pytest.raises(UsageError, match=r"pip install.*datasets"):
        played(jsonl(tmp_path / "b.jsonl", [{"question": "Q", "answer": "x^2"}]))
