import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.envs.tools.playing import call, jsonl, played, texts
from worldloop import UsageError, evaluate
from worldloop.envs.tools.web.browser import origin_of
from worldloop.envs.tools.web.shop import Shop
from worldloop.worldmodel.domains import DOMAINS

pytestmark = pytest.mark.needs("chromium")


@contextlib.contextmanager
def site(pages):
    """Gives its origin, and the paths that it has been asked for. A page that starts with http is a redirect.

    A path that starts with /slow answers late, and one that ends in .csv is a download. A POST asks for `path!body`.
    """
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            time.sleep(0.4 * self.path.startswith("/slow"))
            page = pages.get(self.path.rstrip("?"), "")
            self.send_response(302 if page.startswith("http") else 200 if page else 204)
            self.send_header(*(("location", page) if page.startswith("http") else ("content-type", "text/html")))
            self.send_header("content-disposition", "attachment" if self.path.endswith(".csv") else "inline")
            self.end_headers()
            self.wfile.write(page.encode())

        def do_POST(self):
            self.path += "!" + self.rfile.read(int(self.headers["content-length"])).decode()
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_the_expert_does_held_out_tasks_and_each_episode_has_its_own_shop():
    episodes = evaluate("web", "expert", episodes=6).episodes
    assert [episode.success for episode in episodes] == [True] * 6
    assert {episode.turns[0].observation.text.split()[0] for episode in episodes} == {"What", "Put", "Order"}


def test_mistakes_are_ordinary_steps_typed_text_stays_text_and_an_extra_order_fails_the_task():
    seed = next(seed for seed in range(99) if Shop(seed).make_task().request.startswith("Put"))
    order = ['fill(5, "<img src=x alt=pic>")', "click(6)", "click(1)"]
    actions = [
        "click(99)",
        "go_back()",
        'fill(1, "x")',
        'goto("file:///etc/passwd")',
        *[None] * 5,
        *order,
        'respond("Done.")',
    ]
    first, steps = played("web", actions, seed, view="both", step_seconds=2.0)
    assert all(
        step.observation.text.startswith("Error: ") and "RootWebArea" in step.observation.text for step in steps[:4]
    )
    assert "for <img src=x alt=pic>." in steps[10].observation.text and not steps[-1].success
    assert first.images[0].size == (640, 480) and (255, 215, 0) in {
        colour for _, colour in first.images[0].getcolors(2**16)
    }


def test_the_browser_reaches_only_the_listed_origins(tmp_path):
    with site({}) as (other, reached):
        home = f"""<title>Mine</title><a href="/away">away</a><a href="{other}/link">link</a>
            <a href="{other}/tab" target=_blank>tab</a>
            <img src="{other}/image"><iframe src="{other}/frame"></iframe>
            <script>fetch("{other}/fetch"); new WebSocket("{other.replace("http", "ws")}/socket")</script>"""
        with site({"/": home, "/away": f"{other}/redirect"}) as (mine, asked):
            tasks = jsonl(tmp_path / "tasks.jsonl", {"request": "Look."})
            actions = ["click(1)", "go_back()", "click(2)", call("goto", url=other), call("goto", url=mine), "click(3)"]
            seen = texts("web", actions, origins=[mine], tasks=tasks)
    assert reached == [] and "/away" in asked
    assert all("This origin is not allowed" in seen[step] for step in (0, 2, 5))
    assert seen[3].startswith("Error: that origin is not allowed")


def test_a_slow_page_in_a_new_tab_is_seen_in_the_step_that_opened_it(tmp_path):
    home = """<a href="/slow" target=_blank>link</a><button onclick="window.open('/slow')">script</button>
        <form action="/slow" target=_blank><button>form</button></form><a href="/slow">plain</a>"""
    openers = ["click(1)", "click(2)", "click(3)", 'press(4, "Control+Enter")']
    with site({"/": home, "/slow": "<p>A new page"}) as (mine, asked):
        tasks = jsonl(tmp_path / "tasks.jsonl", {"request": "Look."})
        seen = texts("web", [step for one in openers for step in (one, "go_back()")], origins=[mine], tasks=tasks)
    assert ["A new page" in text for text in seen] == [True, False] * 4
    assert not any(text.startswith("Error") for text in seen)
    assert sum(path.startswith("/slow") for path in asked) == 4


def test_a_new_tab_may_hold_a_posted_form_a_written_page_or_a_download_and_may_close_itself(tmp_path):
    home = """<form action="/save" method=post target=_blank><button name=n value=ann>save</button></form>
        <button onclick="window.open('').document.body.innerText = 'A receipt'">write</button>
        <a href="/table.csv" target=_blank>download</a><button onclick="window.open('/dialog')">dialog</button>
        <title>Home</title>"""
    pages = {"/": home, "/save!n=ann": "<p>Saved", "/table.csv": "a,b"}
    pages["/dialog"] = '<button onclick="window.close()">Finish</button>'
    steps = [
        ("click(1)", "Saved"),
        ("go_back()", "Home"),
        ("click(2)", "A receipt"),
        ("go_back()", "Home"),
        ("click(3)", "downloads are not shown"),
        ("click(4)", "Finish"),
        ("click(1)", "URL: "),  # It closes in its own time.
        ("scroll(0, 9)", "Home"),
    ]
    with site(pages) as (mine, asked):
        tasks = jsonl(tmp_path / "tasks.jsonl", {"request": "Look."})
        seen = texts("web", [action for action, _ in steps], origins=[mine], tasks=tasks, view="both")
    assert [(step, text) for step, text in zip(steps, seen, strict=True) if step[1] not in text] == []
    assert [path for path in asked if path.startswith("/save")] == ["/save!n=ann"]


def test_a_tab_that_never_loads_or_that_opens_more_tabs_ends_its_step(tmp_path):
    home = '<a href="/nothing" target=_blank>nothing</a><a href="/again" target=_blank>again</a>'
    again = "<p>Again<script>if (!window.opener) window.open('/again')</script>"
    with site({"/": home, "/again": again}) as (mine, _):
        tasks = jsonl(tmp_path / "tasks.jsonl", {"request": "Look."})
        seen = texts("web", ["click(1)", "scroll(0, 9)", "click(2)"], origins=[mine], tasks=tasks, step_seconds=5.0)
    assert seen[0].startswith("Error: the new page did not open in time") and seen[1].startswith("URL: ")
    assert seen[2].startswith(f"URL: {mine}/again")


def test_a_tab_that_a_page_opens_as_it_loads_is_not_followed(tmp_path):
    home = "<button>Stay</button><script>window.open('/slow')</script>"
    with site({"/": home, "/slow": "<p>An advert"}) as (mine, asked):
        tasks = jsonl(tmp_path / "tasks.jsonl", {"request": "Look."})
        first, [step] = played("web", ["click(1)"], origins=[mine], tasks=tasks)
    assert "/slow" in asked and "Stay" in first.text and "Stay" in step.observation.text


@pytest.mark.parametrize(
    "origin", ["localhost:3000", "http://*.test", "http://a.test;b.test", "http://a.test/app", "file:///"]
)
def test_an_origin_is_exactly_one_origin(origin):
    with pytest.raises(UsageError, match="each of origins must be"):
        played("web", [], origins=[origin], tasks="tasks.jsonl")
    assert origin_of("HTTPS://A.test/x") == "https://a.test:443" and origin_of("http://a.test\\@b.test") is None


def test_a_recording_spells_calls_as_the_web_domain_does():
    assert DOMAINS["web"].format_action(call("fill", text='a "b"', id=4)) == 'fill(4, "a \\"b\\"")'


def test_a_click_on_a_point_follows_the_link_that_is_there(tmp_path):
    link = '<a href="/next" style="position: fixed; left: 200px; top: 100px; padding: 20px">Next</a>'
    with site({"/": link, "/next": "<title>Second</title>"}) as (origin, _):
        options = {"origins": [origin], "tasks": jsonl(tmp_path / "t.jsonl", {"request": "Go."}), "points": True}
        outside, beside, on = texts("web", ["click_at(640, 1)", "click_at(9, 9)", "click_at(220, 120)"], **options)
    assert outside.startswith("Error: x and y") and "Second" not in beside and "Title: Second" in on
