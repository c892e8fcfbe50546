"""Traces, the sessions of coding agents, the logs of evaluations, and files that are not text."""

import io
import json
import sys
import zipfile

import pytest

from tests.worldmodel.importing.logs import chat, pairs, seen, skipped
from tests.worldmodel.importing.test_formats import damaged
from worldloop import UsageError
from worldloop.records import binary_files
from worldloop.worldmodel.importing.formats.harness import NOT_THE_ENVIRONMENT
from worldloop.worldmodel.importing.formats.spans import NO_CONTENT

SCHEMA = {"name": "get", "description": "Gets an order.", "parameters": {"type": "object"}}
TURNS = [({"name": "get", "arguments": {"id": 7}}, "shipped")]
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is it?"}]
REMINDER = "<system-reminder>\nPONDER\n</system-reminder>"

GEN_AI = [
    {
        "gen_ai.operation.name": "chat",
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief."}]),
        "gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Where is it?"}]}]),
        "gen_ai.output.messages": "PONDER",
        "gen_ai.tool.definitions": json.dumps([SCHEMA]),
    },
    {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "get",
        "gen_ai.tool.call.arguments": '{"id": 7}',
        "gen_ai.tool.call.result": "shipped",
    },
]
OPEN_INFERENCE = [
    {
        "openinference.span.kind": "LLM",
        **{f"llm.input_messages.{i}.message.{key}": one[key] for i, one in enumerate(OPENING) for key in one},
        "llm.tools.0.tool.json_schema": json.dumps({"type": "function", "function": SCHEMA}),
        "output.value": "PONDER",
    },
    {"openinference.span.kind": "TOOL", "tool.name": "get", "input.value": '{"id": 7}', "output.value": "shipped"},
]


def otlp_span(number, attributes, trace="t1", **fields):
    listed = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    named = {"traceId": trace, "spanId": f"s{number}", "name": "span", "startTimeUnixNano": str(17 * 10**17 + number)}
    return {**named, "attributes": listed, **fields}


def otlp(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def jaeger_span(number, attributes):
    tags = [{"key": key, "type": "string", "value": value} for key, value in attributes.items()]
    return {"traceID": "t1", "spanID": f"s{number}", "operationName": "span", "startTime": number, "tags": tags}


def observation(number, kind, **fields):
    return {"id": f"o{number}", "traceId": "t1", "type": kind, "startTime": f"2025-01-01T00:00:0{number}Z", **fields}


def codex(kind, **payload):
    return {"timestamp": "2025-01-01T00:00:00Z", "type": kind, "payload": payload}


def said(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


SAMPLE = {
    "id": 1,
    "epoch": 1,
    "target": "",
    "messages": [
        *OPENING,
        {
            "role": "assistant",
            "content": [{"type": "reasoning", "reasoning": "PONDER"}],
            "tool_calls": [{"id": "a", "function": "get", "arguments": {"id": 7}}],
        },
        {"role": "tool", "tool_call_id": "a", "function": "get", "content": "attachment://f0"},
    ],
    "events": [{"event": "model", "tools": [{**SCHEMA, "description": "attachment://f1"}]}],
    "scores": {"includes": {"value": "C"}},
    "attachments": {"f0": "shipped", "f1": "Gets an order."},
}
SIMULATION = {
    "id": "x",
    "task_id": "3",
    "reward_info": {"reward": 1.0},
    "messages": [
        {"role": "assistant", "content": "Hello."},
        OPENING[1],
        {"role": "user", "tool_calls": [{"id": "u", "name": "restart_phone", "arguments": {}, "requestor": "user"}]},
        {"role": "tool", "id": "u", "content": "PONDER", "requestor": "user"},
        {"role": "assistant", "tool_calls": [{"id": "a", "name": "get", "arguments": {"id": 7}}]},
        {"role": "tool", "id": "a", "content": "shipped", "requestor": "assistant"},
    ],
}
TAU2 = {"info": {"environment_info": {"domain_name": "shop", "policy": "Be brief."}}, "simulations": [SIMULATION]}
LOGS = {
    "otlp": [otlp(otlp_span(2, GEN_AI[1]), otlp_span(1, GEN_AI[0]), otlp_span(0, {"http.method": "POST"}))],
    "tempo": [
        {"batches": [{"instrumentationLibrarySpans": [{"spans": [otlp_span(i, one)]}]}]}
        for i, one in enumerate(OPEN_INFERENCE)
    ],
    "jaeger": [{"data": [{"traceID": "t1", "spans": [jaeger_span(i, one) for i, one in enumerate(GEN_AI)]}]}],
    "phoenix": [
        {"name": "span", "context.trace_id": "t1", "context.span_id": i, "start_time": i}
        | {f"attributes.{key}": value for key, value in one.items()}
        for i, one in enumerate(OPEN_INFERENCE)
    ],
    "langfuse": [
        {
            "trace": {"id": "t1"},
            "observations": [
                observation(2, "TOOL", name="get", input={"args": [], "kwargs": {"id": 7}}, output="shipped"),
                observation(1, "GENERATION", input={"messages": OPENING, "tools": [SCHEMA]}, output="PONDER"),
            ],
        }
    ],
    "inspect": [{"eval": {"task": "shop"}, "samples": [SAMPLE]}],
    "tau2": [TAU2],
    "codex": [
        codex("session_meta", id="s", instructions="Be brief."),
        codex("response_item", **said("<environment_context>PONDER</environment_context>")),
        codex("response_item", **said("Where is it?")),
        codex("event_msg", type="user_message", message="Where is it?"),
        codex("response_item", type="reasoning", summary=[{"text": "PONDER"}]),
        codex("response_item", type="function_call", call_id="a", name="get", arguments='{"id": 7}'),
        codex("response_item", type="function_call_output", call_id="a", output="shipped"),
    ],
}


@pytest.mark.parametrize("name", LOGS)
def test_each_format_gives_the_same_run(imported, name):
    (run,), report = imported(*LOGS[name])
    assert (pairs(run), run.task, run.instructions) == (TURNS, "Where is it?", "Be brief.")
    assert run.tools_inferred if name in ("tau2", "codex") else run.tools == (SCHEMA,)
    assert run.success is (True if name in ("tau2", "inspect") else None)
    assert "PONDER" not in repr(run) and not report.skipped


@pytest.mark.parametrize("name", [*LOGS, "claude_code"])
def test_a_value_of_the_wrong_type_spoils_no_other_record(imported, name):
    lines = LOGS.get(name) or exchange("a", None)
    records = damaged(lines) if name in ("codex", "claude_code") else (one for line in lines for one in damaged(line))
    assert seen(imported(*records, chat("intact"))[0])[-1] == ["intact"]


def test_spans_are_joined_by_trace_in_order_of_time_and_each_counts_once(imported):
    def tool(number, result, trace="t1", **fields):
        answer = {"output.value": result} if result else {}
        return otlp_span(number, {"openinference.span.kind": "TOOL", **answer}, trace, **fields)

    failed = tool(3, None, status={"code": 2, "message": "timed out"})
    wrapped = tool(1, json.dumps({"content": [{"type": "text", "text": "first"}], "isError": False}))
    runs, report = imported(otlp(failed, tool(2, "second"), tool(1, "other", "t2")), otlp(wrapped, failed, tool(4, "")))
    assert sorted(seen(runs)) == [["first", "second", "timed out"], ["other"]] and list(report.skipped) == [NO_CONTENT]


def test_a_conversation_that_names_its_span_is_still_a_conversation(imported):
    assert seen(imported(chat("a", trace_id="t", span_id="s", name="chat", start_time=1))[0]) == [["a"]]


def test_trials_that_went_the_same_way_stay_runs_of_one_task_with_their_own_verdicts(imported):
    runs, _ = imported({**TAU2, "simulations": [SIMULATION, {**SIMULATION, "reward_info": {"reward": 0.0}}]})
    assert [(run.task_id, run.success) for run in runs] == [("shop/3", True), ("shop/3", False)]


def line(name, parent, role, content, **fields):
    message = {"role": role, "content": content}
    return {"uuid": name, "parentUuid": parent, "sessionId": "s", "type": role, "message": message, **fields}


def use(name, parent):
    return line(name, parent, "assistant", [{"type": "tool_use", "id": name, "name": "Read", "input": {}}])


def result(call, content):
    return line(f"{call}-result", call, "user", [{"type": "tool_result", "tool_use_id": call, "content": content}])


def exchange(name, parent):
    return [line(f"{name}-prompt", parent, "user", f"Do {name}."), use(name, f"{name}-prompt"), result(name, name)]


def test_a_rewound_session_becomes_its_branches(imported):
    compacted = {"uuid": "cut", "parentUuid": None, "logicalParentUuid": "c-result", "type": "system"}
    runs, report = imported(
        {"type": "summary", "leafUuid": "a"},
        *exchange("a", None),
        *exchange("b", "a-result"),
        line("dropped", "a-result", "user", "A prompt that led to no call."),
        *exchange("c", "a-result"),
        compacted,
        line("summary", "cut", "user", "PONDER", isCompactSummary=True),
        *exchange("d", "summary"),
        conversations=True,
    )
    assert seen(runs) == [["a", "b"], ["a", "c", "d"]] and runs[0].split == runs[1].split
    assert "PONDER" not in repr(runs) and not report.skipped


def test_parallel_calls_are_not_branches(imported):
    calls = [use("a", "p"), use("b", "a"), result("a", "1"), result("b", "2")]
    assert seen(imported(line("p", None, "user", "Go."), *calls, *exchange("c", "a-result"))[0]) == [["1", "2", "c"]]


def test_what_the_harness_or_the_user_wrote_is_no_observation(imported):
    quoted = f"a file that quotes {REMINDER} in its middle"
    refusals = ["The user doesn't want to proceed with this tool use. Stop.", "exec command rejected by user"]
    results = [f"  text\n\n{REMINDER}\n{REMINDER}\n", REMINDER, quoted, "rm: Permission denied", *refusals]
    (run,), report = imported(chat(*results, task=f"{REMINDER}\nLook."))
    assert (run.task, seen([run])) == ("Look.", [["  text", "", quoted, "rm: Permission denied"]])
    assert report.skipped[NOT_THE_ENVIRONMENT].count == 2


def archive(members, module=zipfile, method=zipfile.ZIP_DEFLATED):
    with module.ZipFile(content := io.BytesIO(), "w", method) as file:
        for name, value in members.items():
            file.writestr(name, value if isinstance(value, str) else json.dumps(value))
    return content.getvalue()


EVAL = {"header.json": {"eval": {"task": "shop"}}, "summaries.json": [], "samples/1_epoch_1.json": SAMPLE}


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, 93])
def test_an_eval_file_gives_what_its_json_gives(imported, method):
    backported = method == 93 and sys.version_info < (3, 14)
    module = pytest.importorskip("backports.zstd.zipfile") if backported else zipfile
    assert imported(archive(EVAL, module, method), name="a.eval")[0] == imported(*LOGS["inspect"])[0]


def test_a_member_that_is_too_large_or_too_deep_is_skipped(imported, monkeypatch):
    monkeypatch.setattr(binary_files, "MAX_CHARACTERS", 5000)
    members = {**EVAL, "samples/large.json": " " * 5001, "samples/deep.json": "[" * 200 + "]" * 200}
    runs, report = imported(archive(members), name="a.eval")
    assert len(runs) == 1
    assert sorted(skipped(report)) == ["larger than 64,000,000 characters", "nested deeper than 100 levels"]


def test_a_failed_call_in_inspect_shows_its_error_and_a_refused_one_is_no_turn(imported):
    def failing(kind):
        answer = {**SAMPLE["messages"][-1], "content": "", "error": {"type": kind, "message": "No."}}
        return {**SAMPLE, "messages": [*SAMPLE["messages"][:-1], answer], "scores": {"a": {"value": "I"}}}

    (run,), report = imported(failing("timeout"), failing("approval"))
    assert (seen([run]), run.success, report.skipped[NOT_THE_ENVIRONMENT].count) == ([["No."]], False, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.eval", archive(EVAL)[:-30], "is not a zip archive"),
        ("a.eval", archive({"notes.txt": ""}), "is not an Inspect log"),
        ("a.parquet", b"{}", "is not Parquet"),
    ],
    ids=["truncated", "another archive", "not Parquet"],
)
def test_a_file_that_is_not_what_its_name_says_is_refused(imported, name, content, message):
    with pytest.raises(UsageError, match=message):
        imported(content, name=name)


def test_parquet_rows_are_read_as_json_rows_are(imported):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def table(columns):
        parquet.write_table(arrow.table(columns), content := io.BytesIO())
        return content.getvalue()

    assert imported(table({"messages": [chat("a")["messages"]]}), name="a.parquet")[0] == imported(chat("a"))[0]
    times = arrow.array([17 * 10**17 + 2, 17 * 10**17 + 1], arrow.timestamp("ns", "UTC"))
    rows = table({"at": times, "tool": ["put", "get"], "input": [{"to": "x"}, {"id": 7}], "out": ["done", "shipped"]})
    mapping = {"order": "at", "tool": "tool", "arguments": "input", "observation": "out"}
    (run,), _ = imported(rows, name="a.parquet", mapping=mapping)
    assert pairs(run) == [*TURNS, ({"name": "put", "arguments": {"to": "x"}}, "done")]


ROWS = [{"kind": kind, "ok": kind != "db", "name": "get", "out": kind} for kind in ("llm", "tool", "db")]
MAPPING = {"tool": "name", "observation": "out"}


@pytest.mark.parametrize(
    ("where", "kept"),
    [("kind=tool", ["tool"]), (["kind=tool", "kind=db"], ["tool", "db"]), (["kind!=llm", "ok=true"], ["tool"])],
)
def test_a_filter_chooses_the_rows(imported, where, kept):
    runs, report = imported(*ROWS, mapping=MAPPING, where=where)
    assert (seen(runs), report.filtered, report.unmatched) == ([kept], 3 - len(kept), [])


@pytest.mark.parametrize(("where", "message"), [("kind", "FIELD=VALUE"), ("kind=Tool", "--where left out 3 records")])
def test_a_wrong_filter_is_named(imported, where, message):
    with pytest.raises(UsageError, match=message):
        imported(*ROWS, mapping=MAPPING, where=where)
