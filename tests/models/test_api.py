import asyncio
import base64
import io
import json
import logging
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing

import pytest
from PIL import Image

from tests.scripted_server import Response, ScriptedServer, completion, in_turn, refusal
from worldloop import Observation
from worldloop.episode import Message, Reply
from worldloop.errors import BudgetSpent, ContextFull, ModelError, RunError, UsageError
from worldloop.evaluation.evaluate import evaluate
from worldloop.model_loader import open_model
from worldloop.models.api.cache import usage_in
from worldloop.models.base import Request, Sampling
from worldloop.recipes.sources import ModelSource, source_of

KEY = "sk-made/up-0123456789"


def question(*parts, seed=0, **sampling):
    return Request([Message("user", Observation(*parts or ["Hello?"]))], Sampling(**sampling), seed)


def ask_all(source, requests, folder=None):
    async def run():
        async with open_model(source, folder) as model:
            return await asyncio.gather(*map(model.generate, requests))

    return asyncio.run(run())


def ask(source, request=None, folder=None):
    return ask_all(source, [request or question()], folder)[0]


def counts(requests, cache_hits):
    """The scripted server charges 10 and 5 tokens."""
    tokens = {"prompt_tokens": 10 * requests, "completion_tokens": 5 * requests}
    return {"requests": requests, "cache_hits": cache_hits, **tokens}


def test_a_request_carries_its_settings_and_its_images_in_order():
    picture = Image.new("RGB", (3, 2), "red")
    with ScriptedServer(lambda _: "Red.") as server:
        request = question("See", picture, "this", seed=7, max_tokens=9, temperature=0.5)
        assert ask(server.source(extra_body={"reasoning_effort": "low"}), request) == Reply("Red.")
    [sent] = server.requests
    before, image, after = sent.pop("messages")[0]["content"]
    assert sent == {"model": "scripted", "seed": 7, "max_tokens": 9, "temperature": 0.5, "reasoning_effort": "low"}
    assert (before["text"], after["text"]) == ("See", "this")
    png = base64.b64decode(image["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert Image.open(io.BytesIO(png)).tobytes() == picture.tobytes()


@pytest.mark.parametrize(
    ("response", "reply"),
    [
        (completion("Yes", reasoning="Hm."), Reply("Yes", "<think>Hm.</think>")),
        (completion("Yes", reasoning_content="Hm."), Reply("Yes", "<think>Hm.</think>")),
        (completion("Ye", finish_reason="length"), Reply("Ye", cut=True)),
        (completion(None, finish_reason="length"), Reply("", cut=True)),
    ],
)
def test_reasoning_and_cuts_are_read_at_the_first_try(response, reply):
    with ScriptedServer(lambda _: response) as server:
        assert ask(server.source()) == reply
    assert len(server.requests) == 1


def test_requests_run_side_by_side_up_to_the_limit():
    three, inside, crowds = threading.Barrier(3, timeout=10), [], []

    def script(request):
        inside.append(None)
        three.wait()
        crowds.append(len(inside))
        three.wait()
        inside.pop()
        return str(request["seed"])

    with ScriptedServer(script) as server:
        replies = ask_all(server.source(concurrency=3), [question(seed=seed) for seed in range(9)])
    assert [reply.text for reply in replies] == list("012345678")
    assert max(crowds) == 3


def test_every_kind_of_failure_draws_on_the_same_retries():
    failures = [refusal(429), "", refusal(503), Response(b"<html>"), Response({"choices": []})]
    with ScriptedServer(in_turn(*failures, "At last.")) as server:
        assert ask(server.source(retries=5)).text == "At last."
    with ScriptedServer(in_turn(*failures, "Too late.")) as server, pytest.raises(ModelError, match="empty at try 5"):
        ask(server.source(retries=4))
    assert len(server.requests) == 5


def test_empty_replies_are_counted_and_asked_again_with_new_seeds_but_not_kept(tmp_path):
    with ScriptedServer(in_turn(" ", " ", "Now.")) as server:
        with pytest.raises(ModelError, match="empty"):
            ask(server.source(retries=1), folder=tmp_path)
        assert ask(server.source(), folder=tmp_path).text == "Now."
    assert server.requests[0]["seed"] != server.requests[1]["seed"]
    assert usage_in(tmp_path) == {"scripted": counts(3, 0)}


def test_a_slow_server_is_tried_again_and_then_named():
    with ScriptedServer(lambda _: time.sleep(2) or "Late.") as server, pytest.raises(ModelError, match="no reply in"):
        ask(server.source(timeout=0.3, retries=1))
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("response", "kind", "words"),
    [
        (refusal(401, "Bad key"), UsageError, "OPENAI_API_KEY"),
        (refusal(404, "The model `script` does not exist."), UsageError, 'did you mean "scripted"'),
        (Response(b"Internal Server Error", 500, {"x-should-retry": "false"}), UsageError, 'does not serve "script"'),
        (refusal(400, "Unrecognized request argument supplied: colour"), UsageError, "remove it from extra_body"),
        (refusal(400, "Too long.", code="context_length_exceeded"), ContextFull, "Too long"),
        (refusal(400, "'max_tokens' is too large. This model's maximum context length is 9"), ContextFull, "is 9"),
        (refusal(400, "The prompt was filtered."), ModelError, "400: The prompt was filtered"),
    ],
)
def test_a_refusal_stops_the_job_or_the_episode_as_its_cause_deserves(response, kind, words):
    with ScriptedServer(lambda _: response) as server, pytest.raises(kind, match=words) as raised:
        ask(server.source(name="script", extra_body={"colour": "red"}))
    assert raised.type is kind
    assert len(server.requests) == 1


def test_a_server_that_was_never_reached_stops_the_job_without_retries():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        source = ModelSource(name="m", base_url=f"http://127.0.0.1:{unheard.getsockname()[1]}/v1", retries=1000)
        with pytest.raises(UsageError, match="cannot reach") as raised:
            ask(source)
    assert raised.type is UsageError


def test_parameters_that_a_server_refuses_are_renamed_or_left_out_from_then_on(caplog):
    def reasoning_model(request):
        for name in sorted(request.keys() & {"max_tokens", "temperature", "top_k"}):
            return refusal(400, f"Unsupported parameter: '{name}' is not supported with this model.", param=name)
        return "Fine."

    with ScriptedServer(reasoning_model) as server:
        ask_all(server.source(retries=0, concurrency=1), [question(seed=seed, top_k=2) for seed in range(2)])
    assert len(server.requests) == 3 + 2
    assert server.requests[-1].keys() == {"model", "messages", "seed", "max_completion_tokens"}
    assert caplog.text.count("does not take") == 2


def test_a_rerun_pays_for_nothing_twice_even_at_another_address(tmp_path):
    assert usage_in(tmp_path) == {}
    with ScriptedServer(lambda request: str(request["seed"])) as first, ScriptedServer(lambda _: "New.") as second:
        ask_all(first.source(), [question(seed=1), question(seed=1), question(seed=2)], tmp_path)
        again = ask_all(second.source(), [question(seed=2), question(seed=3), question(seed=2, top_k=5)], tmp_path)
        assert ask(second.source(name="other"), question(seed=2), tmp_path).text == "New."
    assert [reply.text for reply in again] == ["2", "New.", "New."]
    assert usage_in(tmp_path) == {"scripted": counts(4, 2), "other": counts(1, 0)}


def test_a_spent_budget_keeps_the_replies_in_flight_and_counts_over_resumes(tmp_path):
    requests = [question(seed=seed) for seed in range(6)]
    all_asked = threading.Event()

    def answer(_):
        if len(server.requests) >= 3:
            all_asked.set()
        assert all_asked.wait(60)  # No reply lands before the first three are in flight.
        return "Yes."

    with ScriptedServer(answer) as server:
        for _ in range(2):
            with pytest.raises(BudgetSpent, match="higher token_budget"):
                ask_all(server.source(token_budget=15, concurrency=3), requests, tmp_path)
            assert usage_in(tmp_path)["scripted"]["requests"] == len(server.requests) == 3
        ask_all(server.source(token_budget=1000), requests, tmp_path)
    assert sorted(request["seed"] for request in server.requests) == list(range(6))


def test_a_budget_holds_where_the_server_counts_no_tokens(caplog):
    with ScriptedServer(lambda _: completion("word " * 100, tokens=None)) as server, pytest.raises(BudgetSpent):
        ask_all(server.source(token_budget=100, concurrency=1), [question(seed=seed) for seed in range(2)])
    assert "estimated" in caplog.text


def test_writers_that_share_a_folder_and_are_killed_leave_every_reply_with_its_cost(tmp_path):
    writer = (
        "import itertools, pathlib, sys, time; from worldloop.models.api.cache import ResponseCache, Usage\n"
        "ledger = ResponseCache(pathlib.Path(sys.argv[1]))\n"
        "for n in itertools.count():\n"
        "    ledger.record('m', Usage(1, 0, 10, 5), f'{sys.argv[2]}{n}', {'n': n}); print(flush=True); time.sleep(0.01)"
    )
    writers = [subprocess.Popen([sys.executable, "-c", writer, tmp_path, n], stdout=subprocess.PIPE) for n in "ab"]
    for process in writers:
        with process:
            lines = [process.stdout.readline() for _ in range(5)]
            process.kill()
        assert all(lines)
    usage = usage_in(tmp_path)
    with closing(sqlite3.connect(tmp_path / "served.sqlite")) as database:
        [(kept,)] = database.execute("SELECT count(*) FROM replies")
    assert kept >= 10
    assert usage == {"m": counts(kept, 0)}


def test_a_damaged_ledger_is_named(tmp_path):
    (tmp_path / "served.sqlite").write_text("not a database, by any means")
    with pytest.raises(RunError, match=r"served\.sqlite"):
        usage_in(tmp_path)


def test_a_key_that_the_server_echoes_reaches_no_file_message_or_log(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    escaped = Response(json.dumps(completion(f"It is {KEY}").body).replace("/", "\\/").encode())
    with ScriptedServer(in_turn(escaped, refusal(500, f"Not {KEY}"), refusal(401, f"Not {KEY}"))) as server:
        source = server.source(api_key_env="JUDGE_KEY", retries=0)
        shown = [ask(source, folder=tmp_path).text]
        for seed in (1, 2):
            with pytest.raises(UsageError) as raised:
                ask(source, question(seed=seed), tmp_path)
            shown += traceback.format_exception(raised.value)
    assert server.keys == [KEY] * 3
    assert shown[0] == "It is [key]"
    assert "0123456789" not in "".join([*shown, caplog.text, *(f.read_text("latin-1") for f in tmp_path.iterdir())])


@pytest.mark.parametrize(
    ("url", "settings", "words"),
    [
        ("http://me:hunter2@127.0.0.1/v1", {}, "no credentials"),
        ("http://127.0.0.1/v1?key=hunter2", {}, "no credentials"),
        ("127.0.0.1:8000", {}, "an address such as"),
        ("http://127.0.0.1/v1", {"api_key_env": "sk-hunter2"}, "not a key"),
        ("http://127.0.0.1/v1", {"token_budgt": 5}, 'did you mean "token_budget"'),
        (None, {"token_budget": 5}, "--base-url"),
    ],
)
def test_wrong_settings_are_refused_without_repeating_a_secret(url, settings, words):
    with pytest.raises(UsageError, match=words) as raised:
        source_of("m", url, settings)
    assert "hunter2" not in str(raised.value)


def test_a_request_that_fails_costs_one_episode():
    with ScriptedServer(in_turn(refusal(500), "<answer>Left</answer>")) as server:
        result = evaluate("frozenlake", "scripted", base_url=server.url, served={"retries": 0}, episodes=3, max_turns=1)
    assert result.scores.errors == 1
    assert result.summary()["usage"] == {"scripted": counts(2, 0)}


def test_eval_resumes_a_stopped_job_and_prints_its_tokens_without_torch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from worldloop.cli import main; main()"
    with ScriptedServer(lambda _: "<answer>Left</answer>") as server:
        served = {"token_budget": 30, "concurrency": 1}
        with pytest.raises(BudgetSpent):
            evaluate("frozenlake", "m", base_url=server.url, served=served, episodes=5, max_turns=1, out=tmp_path)
        arguments = f"eval --env frozenlake --model m --base-url {server.url} --episodes 5 --max-turns 1 --json"
        command = [sys.executable, "-c", program, *arguments.split(), "--served", "token_budget=99", "--out", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["usage"] == {"m": counts(5, 0)}  # finished episodes are not played again
    assert "m: 5 requests, 0 cache hits, 50 prompt and 25 completion tokens" in done.stderr


@pytest.mark.parametrize(("extra_body", "kept"), [({}, "temperature"), ({"top_p": 0.8}, "top_p")])
def test_one_of_top_p_and_temperature_is_dropped_where_both_are_refused(caplog, extra_body, kept):
    both, no = {"temperature", "top_p"}, "`temperature` and `top_p` cannot both be specified for this model."
    with ScriptedServer(lambda sent: refusal(400, no, param="None") if both <= sent.keys() else "Fine.") as server:
        assert ask(server.source(extra_body=extra_body), question(top_p=0.9)).text == "Fine."
    assert both & server.requests[-1].keys() == {kept}
    assert caplog.text.count("does not take") == 1


@pytest.mark.parametrize("thought", ["Look first.", "", None])
def test_reasoning_content_and_a_calls_extra_content_are_sent_back_only_if_they_came(thought):
    own = {} if thought is None else {"reasoning_content": thought}
    signed = {} if thought is None else {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    call = {"id": "call00000", "type": "function", "function": {"name": "search", "arguments": '{"query": "owl"}'}}
    message = {"role": "assistant", "content": "", "tool_calls": [call | signed], **own}
    with ScriptedServer(lambda _: Response({"choices": [{"message": message}]})) as server:
        evaluate("search", "scripted", base_url=server.url, agent={"strategy": "tool_call"}, episodes=1, max_turns=2)
    assert [sent for sent in server.requests[1]["messages"] if sent["role"] == "assistant"] == [message]


def test_a_reply_ends_with_the_first_stop_string_that_it_has():
    with ScriptedServer(lambda *_: completion("Up. Then left; then down.")) as server:
        source = ModelSource(name="m", base_url=server.url)
        stopped, whole = ask_all(source, [question(stop=(";", ".")), question(stop=("!",))])
    assert (stopped.text, whole.text) == ("Up.", "Up. Then left; then down.")
