"""Reading chat files: their forms, their bad rows and their splits."""

import asyncio
import base64
import io
import json

import pandas
import pyarrow.parquet
import pytest
from PIL import Image

from tests.games import spec
from tests.tool_games import OPEN
from worldloop import UsageError
from worldloop.envs.chats.env import Chats
from worldloop.rollout.checks import check_env

TOOLS = [{"type": "function", "function": OPEN}]


@pytest.fixture(autouse=True)
def _own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def user(content):
    return {"role": "user", "content": content}


def assistant(content="Yes.", **more):
    return {"role": "assistant", "content": content, **more}


def call(identity, arguments):
    return {"id": identity, "type": "function", "function": {"name": "open", "arguments": arguments}}


def result(identity, content):
    return {"role": "tool", "tool_call_id": identity, "content": content}


def sharegpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def png(colour):
    Image.new("RGB", (8, 8), colour).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def saved(folder, rows, name="chats.jsonl"):
    for colour in ("red", "blue"):
        (folder / f"{colour}.png").write_bytes(png(colour))
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / name)
    else:
        lines = [json.dumps(rows, indent=1)] if name.endswith(".json") else map(json.dumps, rows)
        (folder / name).write_text("\n".join(lines), encoding="utf-8")
    return str(folder / name)


def opened(data, **options):
    async def run():
        async with Chats.prepare({"data": data, **options}, None) as make:
            return make()

    return asyncio.run(run())


def read(env, row=0):
    """Each message as its role, which is in capitals if it has a loss, its parts and its calls' arguments."""
    env.reset(row)
    chat, colours = env.recorded_chat, {(255, 0, 0): "RED", (0, 0, 255): "BLUE"}
    return [
        (
            message.role.upper() if at in chat.replies else message.role,
            *(part if isinstance(part, str) else colours[part.getpixel((0, 0))] for part in message.content.parts),
            *(json.loads(one.arguments) for one in message.calls),
        )
        for at, message in enumerate(chat.messages)
    ]


TOP, LOW = {"drawer": "top", "gently": True}, {"drawer": "low"}
LOOK, AND = {"type": "text", "text": "Look."}, {"type": "text", "text": "And this?"}
BLUE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(png("blue")).decode()}}
FORMS = {
    "openai": {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            user([{"type": "image_url", "image_url": {"url": "red.png"}}, LOOK]),
            assistant("Both.", tool_calls=[call("a", json.dumps(TOP)), call("b", json.dumps(LOW))]),
            result("b", "key"),
            result("a", {"found": None}),
            assistant("A key."),
            user([AND, BLUE]),
            assistant("Blue."),
            user("Thanks."),
        ],
        "tools": TOOLS,
    },
    "trl": {
        "prompt": "A column that only repeats the question.",
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
            user([{"type": "image"}, LOOK]),
            assistant([{"type": "text", "text": "Both."}], tool_calls=[call(None, TOP), call(None, LOW)]),
            *({"role": "tool", "content": [{"type": "text", "text": text}]} for text in ('{"found": null}', "key")),
            assistant([{"type": "text", "text": "A key."}]),
            user([AND, {"type": "image"}]),
            assistant([{"type": "text", "text": "Blue."}]),
        ],
        "images": ["red.png", "blue.png"],
        "tools": TOOLS,
    },
    "sharegpt": {
        "system": "Be brief.",
        "conversations": sharegpt(
            ("human", "<image>\nLook."),
            ("gpt", "Both."),
            ("function_call", json.dumps([{"name": "open", "arguments": one} for one in (TOP, LOW)])),
            ("observation", '{"found": null}'),
            ("observation", "<tool_response>\nkey\n</tool_response>"),
            ("gpt", "A key."),
            ("human", "And this? <image>"),
            ("gpt", "Blue."),
        ),
        "images": ["red.png", "blue.png"],
        "tools": json.dumps([OPEN]),
    },
}


@pytest.mark.parametrize(
    ("form", "suffix"),
    [("openai", "jsonl"), ("trl", "jsonl"), ("trl", "parquet"), ("sharegpt", "json"), ("sharegpt", "parquet")],
)
def test_every_form_gives_the_same_chat(tmp_path, form, suffix):
    row = FORMS[form]
    if suffix == "parquet":
        row = row | {"images": [{"bytes": png(colour), "path": None} for colour in ("red", "blue")]}
    env = opened(saved(tmp_path, [row], f"chats.{suffix}"))
    assert read(env) == [
        ("system", "Be brief."),
        ("user", "RED", "Look."),
        ("ASSISTANT", "Both.", TOP, LOW),
        ("tool", '{"found": null}'),
        ("tool", "key"),
        ("ASSISTANT", "A key."),
        ("user", "And this?", "BLUE"),
        ("ASSISTANT", "Blue."),
    ]
    assert env.tools == [OPEN]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"prompt": [user("A"), assistant("B"), user("C")], "completion": [assistant("D")], "image": "red.png"},
            [("user", "RED", "A"), ("assistant", "B"), ("user", "C"), ("ASSISTANT", "D")],
        ),
        (
            {"instruction": "C", "input": "c", "output": "D", "history": [["A", "B"]], "system": ""},
            [("user", "A"), ("ASSISTANT", "B"), ("user", "C\nc"), ("ASSISTANT", "D")],
        ),
        (
            {"messages": [assistant("Hi"), user("A"), assistant("B", weight=0), user("C"), assistant(" D\n")]},
            [("assistant", "Hi"), ("user", "A"), ("assistant", "B"), ("user", "C"), ("ASSISTANT", " D\n")],
        ),
        (
            {"messages": [user("A"), assistant("B", reasoning_content="Hm.")]},
            [("user", "A"), ("ASSISTANT", "<think>\nHm.\n</think>\n\nB")],
        ),
    ],
)
def test_prompts_weights_and_reasoning(tmp_path, row, expected):
    assert read(opened(saved(tmp_path, [row]))) == expected


ALPACA = {"instruction": "Translate.", "input": "café", "output": "Coffee."}
ASKED, SAID = user("Translate.\ncafé"), assistant("Coffee.")
NAN = float("nan")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED | {"role": " User "}, SAID | {"role": "model"}]},
        {"conversations": sharegpt(("human", ASKED["content"]), ("chatgpt", "Coffee."))},
        {"instruction": "Translate.", "context": "café", "response": "Coffee."},
        {"prompt": "### Instruction: Translate. ### Input: café ### Output: Coffee.", **ALPACA},
        {"prompt": json.dumps([ASKED]), "completion": json.dumps([SAID])},
        {"prompt": ASKED, "completion": SAID},
        {"messages": [ASKED, SAID | {"tool_calls": None}], "system": NAN, "tools": NAN, "images": NAN},
        {"messages": NAN, "history": NAN, **ALPACA},
    ],
    ids=["roles", "sharegpt dump", "dolly", "formatted prompt", "json text", "single messages", "nan", "nan messages"],
)
def test_rows_as_other_tools_write_them_give_the_clean_chat(tmp_path, row):
    assert read(opened(saved(tmp_path, [row]))) == [("user", "Translate.\ncafé"), ("ASSISTANT", "Coffee.")]


@pytest.mark.parametrize("row", [ALPACA, {"messages": [ASKED, SAID]}, {"prompt": [ASKED], "completion": [SAID]}])
def test_csv_files_and_wrapped_lists_give_the_clean_chat(tmp_path, row):
    expected = [("user", "Translate.\ncafé"), ("ASSISTANT", "Coffee.")]
    (wrapped := tmp_path / "chats.json").write_text(json.dumps({"data": [row]}))
    assert read(opened(str(wrapped))) == expected
    pandas.DataFrame([row]).to_csv(table := tmp_path / "chats.csv", sep=";", encoding="cp1252")
    with pytest.raises(UsageError, match="set the option encoding"):
        opened(str(table))
    assert read(opened(str(table), encoding="cp1252")) == expected


def test_a_reply_that_spells_a_message_stays_text_after_a_plain_prompt(tmp_path):
    row = {"prompt": "Write a message.", "completion": json.dumps(SAID)}
    assert read(opened(saved(tmp_path, [row])))[1] == ("ASSISTANT", json.dumps(SAID))


def test_a_csv_file_with_other_columns_is_told_how_chats_name_them(tmp_path):
    (table := tmp_path / "chats.csv").write_text("Frage,Antwort\nA,B\n")
    with pytest.raises(UsageError, match="prompt: NAME, completion: NAME"):
        opened(str(table))
    with pytest.raises(UsageError, match='did you mean "Antwort"'):
        opened(str(table), columns={"prompt": "Frage", "completion": "Antwrt"})
    env = opened(str(table), columns={"prompt": "Frage", "completion": "Antwort"})
    assert read(env) == [("user", "A"), ("ASSISTANT", "B")]


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(UsageError, match="has no rows"):
        opened(saved(tmp_path, []))


BAD_ROWS = [
    ({"messages": "Hello"}, "no list of messages"),
    ({"messages": [user("A")]}, "no reply of the assistant's"),
    ({"messages": [user("A"), assistant(" ")]}, "an empty reply"),
    ({"messages": [user("A"), assistant(NAN)]}, "an empty reply"),
    ({"messages": [{"role": "user", "text": "A"}, assistant()]}, "(message 1): a user's message with no content"),
    ({"instruction": "", "output": "B"}, "an empty prompt"),
    ({"messages": [user("A"), "B"]}, "(message 2): a message that is not an object"),
    ({"messages": [{"content": "A"}]}, "a message that cannot be read"),
    ({"messages": [{"role": "narrator", "content": "A"}]}, "(message 1, narrator): a role that is not"),
    ({"messages": [user([{"type": "input_audio"}]), assistant()]}, "neither text nor an image"),
    ({"messages": [user("<video>"), assistant()], "videos": ["a.mp4"]}, "video or audio"),
    ({"messages": [user("<image>"), assistant()]}, "(0 for 1): images that do not match"),
    ({"messages": [user("A"), assistant()], "images": ["green.png"]}, "an image file that is missing"),
    ({"messages": [user("A"), assistant([BLUE])]}, "an image that is not the user's"),
    ({"messages": [user("A"), assistant(weight=0.5)]}, "a weight that is not 0 or 1"),
    ({"messages": [user("A"), assistant(tool_calls=[call("a", "{oops")])]}, "not a JSON object"),
    ({"messages": [user("A"), result("a", "B"), assistant()]}, "a tool's result that follows no reply"),
    (
        {"messages": [user("A"), assistant(tool_calls=[call("a", LOW)]), result("b", "B"), assistant()]},
        "(a, b): tool calls that do not have one result each",
    ),
    ({"conversations": sharegpt(("human", "A"), ("function_call", "open()"))}, "not valid JSON"),
    ({"messages": [user("A"), assistant()], "tools": "open"}, "tools that are not a list"),
    ({"messages": [user("A"), assistant()] * 1001}, "more than 2,000 messages"),
]


def test_bad_rows_are_named_by_their_lines_and_may_be_skipped(tmp_path, caplog):
    data = saved(tmp_path, [*(row for row, _ in BAD_ROWS), {"messages": [user("Good?"), assistant()]}])
    with pytest.raises(UsageError, match=f"has {len(BAD_ROWS)} bad rows") as error:
        opened(data)
    lines = {line.split()[0].rstrip(":"): line for line in str(error.value).splitlines()[1:]}
    for number, (_, reason) in enumerate(BAD_ROWS, start=1):
        assert reason in lines[f"{data}:{number}"]
    env = opened(data, skip_bad_rows=True)
    assert read(env)[0] == ("user", "Good?") and f"{len(BAD_ROWS)} bad rows" in caplog.text


def test_a_column_of_another_name_is_asked_for_and_can_be_named(tmp_path):
    data = saved(tmp_path, [{"dialogue": [user("A"), assistant()]}])
    with pytest.raises(UsageError, match=r"chats\.jsonl:1 has no column of messages, among dialogue"):
        opened(data)
    with pytest.raises(UsageError, match='did you mean "dialogue"'):
        opened(data, columns={"messages": "dialog"})
    assert read(opened(data, columns={"messages": "dialogue"})) == [("user", "A"), ("ASSISTANT", "Yes.")]


@pytest.mark.parametrize("greeting", [[], [user("Hi"), assistant("Hello.")]])
def test_copies_samples_and_prefixes_of_a_chat_share_a_split(tmp_path, greeting):
    rows = []
    for topic in range(100):
        asked, again = user(f"Topic {topic}?"), user(f" topic  {topic}?")
        chats = [[asked, assistant()], [again, assistant("No.")], [asked, assistant(), user("Why?"), assistant("So.")]]
        rows += [{"messages": greeting + chat} for chat in chats]
    topics = [{row // 3 for row in split} for split in opened(saved(tmp_path, rows)).splits().values()]
    assert sum(map(len, topics)) == 100 and min(map(len, topics)) >= 4


def test_a_chat_that_opens_like_a_given_test_chat_is_not_trained_on(tmp_path):
    rows = [{"messages": [user(f"Topic {topic}?"), assistant()]} for topic in range(20)]
    test = saved(tmp_path, [{"messages": [user("Topic 3?"), assistant("No.")]}], "other.jsonl")
    env = opened(saved(tmp_path, rows), test=test)
    asked = {name: [read(env, row)[0][1] for row in split] for name, split in env.splits().items()}
    assert asked["test"] == ["Topic 3?"] and len({*asked["train"], *asked["validation"]} - {"Topic 3?"}) == 19
    assert sum(map(len, asked.values())) == 20


def test_the_example_passes_its_checks():
    findings = {one.check: one.status for one in asyncio.run(check_env(spec("chats", data="examples/chats.jsonl")))}
    assert "fail" not in findings.values() and findings["expert"] == findings["held out"] == "ok"
