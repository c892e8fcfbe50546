"""The report, in a real browser."""

import json
import math
import shutil
from contextlib import chdir
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import worldloop
from tests.games import Doors, Says, run_episodes, spec
from tests.rollout.test_screens import Slides
from tests.runs.made_up import made_up_run, scores
from tests.system_packages import chromium
from tests.training.test_clips import Clips
from worldloop import Observation, UsageError, evaluate, load_recipe
from worldloop.reasoning.states.grid import GridState
from worldloop.rollout.scores import score
from worldloop.rollout.scripted import SCRIPTED
from worldloop.runs import report
from worldloop.runs.files import append_line, encode, write_text
from worldloop.runs.folder import RunFolder, SweepFolder
from worldloop.runs.report import write_report
from worldloop.worldmodel import BenchSettings, bench

pytestmark = pytest.mark.needs("chromium")

HOSTILE = "</script><img src=x onerror=\"document.title='owned'\"><!-- {{ 7 * 7 }} & <b>bold"
REPLY = (
    f"<think><observation>goal: above left</observation><reasoning>{HOSTILE}</reasoning>"
    "<prediction>nothing</prediction></think><answer>Up, <i>Jump</i></answer>"
)
LAKE = GridState(
    (1, 1),
    {"hole": [(2, 1)], "goal": [(0, 0)]},
    weights={"goal": 0.7, "hole": 0.3},
    half_credit=True,
    synonyms={"goal": ["star"]},
)
BELIEFS = {
    "observation": "The star is up and to the left. A hole is below me, to the right.",
    "prediction": "The star is to the north west, and a hole is below me.",
}
LONG_LINE = "word " * 300
V1 = Path(__file__).parents[1] / "formats/v1"
PHONE = {"width": 375, "height": 740}


def hostile_run(path):
    run = RunFolder(path)
    with run.claim("train"):
        run.begin(load_recipe("demo", [f"stages.1.name={json.dumps(HOSTILE)}"]))
        (said,) = run_episodes(Says(REPLY), spec("frozenlake", ice=1.0))
        turn = replace(said.turns[0], rewards={"task": 1.0, "state": -0.25}, advantages=((HOSTILE, 2.0), ("Up", -1.0)))
        solved = run_episodes(SCRIPTED["expert"], spec("sokoban", view="text"), range(3))
        run.episodes.save(2, "validation", solved, "natural")
        run.episodes.save(3, "test", [replace(said, turns=(turn,), instructions=HOSTILE), *solved], "natural")
        figures = asdict(score(solved)) | {"reward_parts": {HOSTILE: 1.0}}
        for step in (1, 2, 3):
            append_line(
                run.metrics_file, {"step": step, "kind": "train", "stage": HOSTILE, "entropy": 1 / step, **figures}
            )
        append_line(run.metrics_file, {"step": 2, "kind": "validation", "stage": HOSTILE, **figures})
        append_line(run.metrics_file, {"step": 3, "kind": "test", "stage": HOSTILE, **figures})
    return run


def long_run(path):
    """A warm start of 100 steps, and then 2,000 of RL, with a spike of the parity gap and two steps of NaN."""
    run = made_up_run(path, 0.5, finished=False)
    rows = [{"step": step, "kind": "train", "stage": "warm_start", "loss": 1 / step} for step in range(1, 101)]
    rows.append({"step": 100, "kind": "test", "stage": "warm_start", "reward_parts": {"task": 0.1, "format": -0.5}})
    for step in range(101, 2101):
        row = {"step": step, "kind": "train", "stage": "rl", "reward_parts": {"task": step / 2100, "format": -0.1}}
        broken = {"grad_norm": math.nan, "value_loss": math.inf} if step in (1500, 1501) else {}
        rows.append(row | {"parity_gap": 5e-3 if step == 1234 else 1e-6, "grad_norm": 1.0} | broken)
        if step % 700 == 0:
            rows.append(row | {"kind": "validation", "reward_parts": {"task": 0.25, "format": -0.2}})
    rows.append(rows[-1] | {"kind": "test", "episodes": 500})
    write_text(run.metrics_file, "".join(encode(scores(row["step"] / 2100) | row) for row in rows))

    (lake,) = run_episodes(Says(REPLY), spec("frozenlake", ice=1.0))
    accuracy = {"state": LAKE.score(BELIEFS["observation"], "natural"), "prediction": 1.0}
    turn = replace(lake.turns[0], fields=BELIEFS, state_before=LAKE, state_after=LAKE, accuracy=accuracy)
    (question,) = run_episodes(Says("<answer>99</answer>"), spec("shapes", kinds="count"), strategy="no_think")
    doors = run_episodes(SCRIPTED["expert"], spec(Doors), range(5), strategy="no_think")
    failed = run_episodes(SCRIPTED["expert"], spec(Doors, fuse=1.0), [77], strategy="no_think")
    believing = replace(lake, turns=(replace(turn, rewards={"task": math.nan}),))
    run.episodes.save(700, "validation", [*doors, *failed], "natural")
    run.episodes.save(2100, "test", [believing, question, *doors, *failed], "natural")
    return run


def compared_runs(path):
    for lr, tops in {"1e-3": (0.2, 0.4), "2e-3": (0.5, 0.9)}.items():
        for seed, top in enumerate(tops):
            made_up_run(path / f"{lr}-{seed}", top, f"seed={seed}", f"stages.rl.lr={lr}")
    return RunFolder(path)


def unlike_runs(path):
    changes = ["model=acme/tiny", "stages.rl.algorithm.clip_high=0.3", "envs.0.options.size=5", "model.lora.rank=4"]
    first = made_up_run(path / "a", 0.2)
    made_up_run(path / "b", 0.4, *changes, "seed=1", "agent.top_k=5")
    made_up_run(path / "c", 0.4, "stages.rl.lr=1", finished=False)
    evaluate("frozenlake", "expert", episodes=3, out=path / "scored")
    episodes = run_episodes(SCRIPTED["expert"], spec(Doors), range(10), strategy="no_think")
    for step in (1, 2, 3, 4):
        first.episodes.save(step, "train", episodes, "natural")
    return RunFolder(path)


def young_sweep(path):
    """Only the first of its two arms has begun."""
    with (swept := SweepFolder(path)).claim("sweep"):
        swept.note_arms(["lr=1", "lr=2"])
    run = made_up_run(path / "arms/lr=1/seed-0", 0.5, finished=False)
    (door,) = run_episodes(SCRIPTED["expert"], spec(Doors), strategy="no_think")
    result = replace(door.turns[0].results[0], observation=Observation("3 files"))
    turn = replace(door.turns[0], fields={"answer": "2 files"}, results=(result,))
    run.episodes.save(5, "test", [replace(door, strategy="next_observation", turns=(turn,))], "natural")
    return RunFolder(path)


def benchmark(path, rows):
    path.with_suffix(".jsonl").write_text("\n".join(map(json.dumps, rows)))
    bench([path.with_suffix(".jsonl")], path, BenchSettings())
    return RunFolder(path)


def predicted(name, prediction, truth, action="ls", **more):
    return {"task": "swe", "id": name, "prompt": [action], "response": [truth], "gen": prediction, **more}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder with every page. They are written first, since nothing can be played beside Playwright's event loop."""
    root = tmp_path_factory.mktemp("reports")
    lines = [f"line {number}" for number in range(300)]
    rows = [
        *[predicted("exact", "same\ntrue line", "same\ntrue line")] * 60,
        predicted("near", "total 12 files in /tmp", "total 13 files in /tmp"),
        predicted("hostile", f"same\n{HOSTILE}", "same\ntrue line", HOSTILE),
        predicted("empty", "", "same\ntrue line"),
        predicted(
            "long",
            "\n".join([f"{LONG_LINE}cat", *lines[:100], *(f"{line}\nextra {line}" for line in lines[100:])]),
            "\n".join([f"{LONG_LINE}dog", *lines]),
            f"echo {LONG_LINE}end",
        ),
    ]
    judged = [
        predicted("good", "a b", "a c", failed=0.0, total_score=5),
        predicted("poor", "a b", "a c", failed=0.0, total_score=1),
        predicted("unjudged", "a b", "a c", failed=1.0, total_score=0, error_message="the judge timed out"),
        predicted("empty", "", "a c", failed=1.0),
    ]
    folders = {
        "hostile": hostile_run(root / "<u>run"),
        "long": long_run(root / "long"),
        "seeds": compared_runs(root / "seeds"),
        "young": young_sweep(root / "young"),
        "released": RunFolder(shutil.copytree(V1 / "sweep", root / "released")),
        "bench": benchmark(root / "bench", rows),
        "judged": benchmark(root / "judged", judged),
    }
    for name, folder in folders.items():
        write_report([folder], root / f"{name}.html")
    unlike = unlike_runs(root / "unlike")
    (root / "viewer/acme/tiny").mkdir(parents=True)
    with chdir(root / "viewer"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "MOST_EPISODES", 64)
        patch.setattr(report, "MOST_PREDICTIONS", 4)
        write_report([unlike], root / "unlike.html")
        write_report([folders["bench"]], root / "sampled.html")
    return root


@pytest.fixture(scope="module")
def browser(root):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium())


@pytest.fixture
def visit(browser, root):
    """Opens a page by its name or its address in a new tab, in which nothing may go wrong or be fetched."""
    context, problems = browser.new_context(has_touch=True), []
    context.set_default_timeout(10_000)

    def visit(name, address=""):
        page, url = context.new_page(), name if "://" in name else (root / f"{name}.html").as_uri() + address
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: url.startswith(request.url) or problems.append(request.url))
        page.goto(url)
        return page

    yield visit
    context.close()
    assert problems == []


def address_of(page):
    """Playwright's own `url` is a copy, which follows a script's change only some time later."""
    return page.evaluate("location.href")


@pytest.fixture
def page(visit):
    return visit("hostile")


def chart(page, title):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def cells(row):
    return row.locator("td").all_text_contents()


def test_a_turn_shows_its_picture_the_statement_beside_the_truth_and_each_reward(page, root):
    turn = page.locator(".turn").first
    assert turn.locator("img").evaluate("image => image.naturalWidth") == 256
    truth = RunFolder(root / "<u>run").episodes.load()[3]["turns"][0]["state_before"]
    assert turn.locator("tr").nth(1).locator("td").all_inner_texts()[:3] == ["observation", "goal: above left", truth]
    assert turn.locator(".parts span").all_inner_texts() == ["task +1.000", "state \u22120.250"]
    assert "invalid action" in turn.inner_text()


def test_model_text_stays_text(page):
    assert HOSTILE in page.locator(".turn").first.inner_text() and HOSTILE in page.locator("#scores").inner_text()
    assert page.title() == "worldloop: <u>run"
    assert page.locator("b, i, u, img[src=x]").count() == 0


def test_curves_are_drawn_and_episodes_can_be_chosen(page):
    success = page.locator("figure", has_text="Success")
    assert len(success.locator("polyline").get_attribute("points").split()) == 3
    assert success.locator("circle").count() == 1
    page.select_option("#outcome", "solved")
    assert page.locator(".list button").count() == 3
    page.locator(".list button").nth(1).click()
    assert "# # # # # #" in page.locator(".turn").first.inner_text()


def test_a_token_is_coloured_by_the_sign_and_the_size_of_its_advantage(page):
    tokens = page.locator(".advantages span")
    assert tokens.all_inner_texts() == [HOSTILE, "Up"]
    assert [token.get_attribute("title") for token in tokens.all()] == ["+2.000", "\u22121.000"]
    assert "--accent) 60%" in tokens.first.get_attribute("style") and "--bad) 30%" in tokens.last.get_attribute("style")


def test_seeds_are_averaged_into_a_curve_with_a_band_and_a_row(visit):
    page = visit("seeds")
    first, second = (row.locator("td").all_inner_texts() for row in page.locator(".comparing tr").all()[1:])
    assert first[:3] == ["● 1e-3-0, 1e-3-1", "0.300 0.000 to 1.000", "0.20, 0.40"] and second[3].startswith("+0.400")
    success = page.locator("figure", has_text="Success")
    assert (success.locator("polygon").count(), success.locator("polyline").count()) == (2, 2)
    page.locator(".legend input").first.uncheck()
    assert success.locator("polygon").count() == 1
    assert chart(visit(address_of(page)), "Success").locator("polygon").count() == 1
    health = "Entropy, KL of an update, Parity gap, Explained variance, Repeated statements, Valid format"
    assert ", ".join(page.locator("#health h3").all_inner_texts()) == health


def test_a_damaged_or_newer_file_is_named(tmp_path):
    run = made_up_run(tmp_path, 0.5)
    good = run.metrics_file.read_text()
    for line, message in [("{oops", "metrics.jsonl:1 is damaged"), ('{"format_version": 2}', "upgrade worldloop")]:
        run.metrics_file.write_text(f"{line}\n{good}")
        with pytest.raises(UsageError, match=message):
            write_report([run], run.report_file)


def test_each_part_of_the_reward_has_a_curve_with_its_held_out_points(visit):
    page = visit("long")
    assert page.locator("#rewards h3").all_inner_texts() == ["task", "format"]
    part = chart(page, "format")
    assert len(part.locator("polyline").get_attribute("points").split()) == 200
    assert (part.locator("circle").count(), part.locator("rect.test").count()) == (3, 2)
    part.locator("circle").first.hover(force=True)
    assert part.locator("output").inner_text() == "-0.2 at step 700, in validation"


def test_each_chart_has_a_caption_with_its_healthy_range(visit):
    page = visit("seeds")
    captions = page.locator("figcaption").all_inner_texts()
    assert len(captions) == page.locator("figure").count() == 7 and all(". Healthy: " in one for one in captions)
    chart(page, "Parity gap").locator("svg").hover()
    assert "Healthy: under 0.001 in float32." in chart(page, "Parity gap").locator("figcaption").inner_text()


def test_zooming_shows_one_stage_from_the_test_before_it(visit):
    page = visit("long")
    page.select_option("#stage", "warm_start")
    assert page.locator("#curves h3").all_inner_texts() == ["Success", "Supervised loss"]
    assert chart(page, "Supervised loss").locator("text.step").last.text_content() == "100"
    page.select_option("#stage", "rl")
    sent = visit(address_of(page))
    assert sent.input_value("#stage") == "rl" and sent.locator("#curves h3").all_inner_texts() == ["Success"]
    assert chart(sent, "Success").locator("rect.test").count() == 2
    page.go_back()
    chart(page, "Supervised loss").wait_for()
    assert page.input_value("#stage") == "warm_start"


def test_a_smoothed_point_says_so_and_keeps_its_maximum(visit):
    page = visit("long")
    parity = chart(page, "Parity gap")
    note = parity.locator(".smoothed").inner_text()
    assert note.startswith("Smoothed over 10 steps") and note.endswith("Maximum: 0.005 at step 1234.")
    parity.scroll_into_view_if_needed()
    bars, line = (parity.locator(shape).bounding_box() for shape in ("path.range", "polyline"))
    assert bars["height"] > 5 * line["height"]
    page.mouse.move(bars["x"] + bars["width"] * (1235.5 - 105.5) / 1990, bars["y"] + 5)
    assert parity.locator("output").inner_text() == (
        "5e-4 is the mean of steps 1231 to 1240, in training. Their maximum is 0.005, at step 1234"
    )
    assert chart(page, "Supervised loss").locator(".smoothed").count() == 0


def test_nan_is_flagged_at_the_top_in_its_chart_and_in_an_episode(visit):
    page = visit("long")
    assert page.get_by_role("alert").inner_text() == (
        "NaN or infinite in long: grad_norm at step 1500 and 1 more; value_loss at step 1500 and 1 more."
    )
    norm = chart(page, "Gradient norm")
    assert norm.locator("path.fault").count() == 2 and "NaN or infinite at step 1500 and 1 more" in norm.inner_text()
    assert page.locator(".parts .bad").all_inner_texts() == ["task NaN"]


def test_an_episode_and_its_filters_have_an_address_that_opens_the_same_view(visit):
    page = visit("long")
    page.select_option("#set", "validation-700")
    page.select_option("#outcome", "solved")
    page.locator(".list button").nth(3).click()
    link = page.get_by_role("link", name="Link to this episode").evaluate("link => link.href")
    for sent in map(visit, (address_of(page), link)):
        assert (sent.input_value("#set"), sent.input_value("#outcome")) == ("validation-700", "solved")
        assert "Doors, seed 3" in sent.locator('.list [aria-current="true"]').inner_text()
        assert sent.locator(".detail").inner_text() == page.locator(".detail").inner_text()
        assert sent.evaluate("scrollY") > 0


def test_an_address_of_something_that_the_page_lacks_says_so(visit):
    page = visit("long", "#set=<b>gone&episode=test-5.1")
    assert page.locator("#episodes .notice").all_inner_texts() == [
        'The address names the set "<b>gone", which this page does not hold.',
        'The address names the episode "test-5.1", which this page does not hold.',
    ]


def test_search_finds_episodes_in_one_set_or_in_all(visit):
    page = visit("long")
    page.fill("#search", "HINGE broke")
    assert page.locator(".list button").count() == 1
    assert page.inner_text("#episodes .sample").endswith("Matching: 1, and 1 in other sets.")
    assert page.evaluate("CSS.highlights.get('found-episodes').size") == 1
    page.select_option("#set", "all")
    assert visit(address_of(page)).locator(".list button").count() == 2
    page.fill("#search", "(.*")
    assert page.inner_text(".detail") == "No episode of this set matches."


def test_a_sample_says_how_many_it_is_of(visit):
    page = visit("long")
    assert page.locator("#set option:checked").inner_text() == "step 2100, test (8 of 500)"
    assert page.inner_text("#episodes .sample") == "A sample: 8 of 500 episodes."
    page = visit("unlike")
    assert page.inner_text("#episodes .sample") == "All 3 episodes."
    page.select_option("#set", "a/train-4")
    assert page.inner_text("#episodes .sample") == "A sample: 5 of 10 episodes. 10 are stored on disk."
    assert "the worst 4 of 64 predictions" in visit("sampled").inner_text("#predictions .sample")


def test_a_misplaced_hole_is_marked_and_not_green_and_other_words_for_the_truth_are(visit):
    wrong, right = visit("long").locator(".turn tr").all()[1:3]
    assert cells(wrong) == ["observation", BELIEFS["observation"], "hole: below same column; goal: above left", "0.85"]
    assert wrong.locator("mark").all_inner_texts() == ["right", "same column"]
    assert (wrong.locator(".good").count(), right.locator(".good").count(), right.locator("mark").count()) == (0, 1, 0)


def test_a_question_shows_its_key_as_the_truth(visit, root):
    key = RunFolder(root / "long").episodes.load()[7]["reference"]["answer"]
    row = visit("long", "#episode=test-2100.2").locator(".turn tr").last
    assert cells(row) == ["answer", "99read as 99", key, "wrong"] and int(key) < 10


def test_predictions_come_worst_first_with_the_differing_words_marked(visit):
    page = visit("bench")
    names = [heading.split(" · ")[1] for heading in page.locator(".comparison h3").all_inner_texts()]
    # These have no prediction, and then none, half, most and all of their lines right.
    assert names[:5] == ["empty", "near", "hostile", "long", "exact"]
    assert page.locator(".comparison").nth(1).locator("mark").all_inner_texts() == ["12", "13"]
    hostile = page.locator(".comparison").nth(2)
    assert hostile.locator(".diff div").all_text_contents() == ["  same", f"\u2212 {HOSTILE}", "+ true line"]
    assert "rubric" not in page.locator("main").inner_text().lower() and page.locator("b, img").count() == 0
    assert len(names) == 50
    page.click("#more")
    assert page.locator(".comparison").count() == 64
    page.select_option("#order", "file")
    assert page.locator(".comparison h3").first.inner_text().startswith("exact")


def test_predictions_can_be_searched_and_sent(visit):
    page = visit("bench")
    page.fill("#find", "13 files")
    sent = visit(address_of(page))
    assert sent.locator(".comparison").count() == 1
    linked = visit(sent.get_by_role("link").evaluate("link => link.href"))
    assert linked.inner_text(".linked") == sent.inner_text(".comparison")


def test_all_that_is_folded_in_a_long_prediction_can_be_opened(visit):
    card = visit("bench", "#find=extra").locator(".comparison")
    assert card.locator("mark").all_inner_texts() == ["cat", "dog"] and card.locator(".diff div").count() < 120
    assert card.locator(".fold").count() == 5
    for _ in range(5):
        card.locator(".fold").first.click()
    lines = card.locator(".diff div").all_text_contents()
    assert card.locator("pre").first.text_content() == f"echo {LONG_LINE}end"
    assert [line[2:] for line in lines if line[0] in " +"] == [f"{LONG_LINE}dog", *(f"line {n}" for n in range(300))]
    assert len(lines) == 502
    assert card.page.evaluate("CSS.highlights.get('found-predictions').size") == 200


def test_a_world_models_episode_marks_the_words_that_it_got_wrong(visit):
    assert visit("young").locator(".turn .diff mark").all_inner_texts() == ["2", "3"]


def test_failed_means_that_it_could_not_be_scored(visit):
    page = visit("judged")
    names = [heading.split(" · ")[1] for heading in page.locator(".comparison h3").all_inner_texts()]
    assert names == ["empty", "poor", "unjudged", "good"]
    page.select_option("#verdict", "failed")
    reasons = page.locator(".comparison h3 .bad").all_inner_texts()
    assert reasons == ["failed: no prediction", "failed: no verdict from the judge"]
    assert page.locator('#scores [data-heading="failed"]').all_inner_texts() == ["2"]
    page = visit("long", "#outcome=failed")
    assert page.locator(".list button").count() == 1 and "the hinge broke" in page.inner_text(".detail")
    assert "A wrong answer has not failed." in page.inner_text("#scores")


def test_a_comparison_names_the_runs_and_the_sets_of_episodes_that_it_leaves_out(visit):
    page = visit("unlike")
    assert page.locator("#comparison .note").all_inner_texts() == [
        "Left out of the table's scores, as unfinished: c",
        "Left out of the difference from the first row, as the first row has no finished run of that seed: b",
        "Left out of the table, as not training runs (see Scores): scored",
    ]
    assert page.locator("#left-out div").all_text_contents() == ["a: train at step 2"]


def test_a_sweep_with_one_run_so_far_names_the_arms_that_have_not_begun(visit):
    assert visit("young").locator(".note").all_inner_texts() == ["Left out of this page, as not yet begun: lr=2"]
    assert visit("bench").locator(".note").count() == 0


def test_a_run_that_the_first_release_stored_shows_its_curves_and_episodes(visit):
    page = visit("released", "#set=train-42")
    assert page.locator("#rewards h3").all_inner_texts() == ["task", "format"]
    assert chart(page, "task").locator("rect.test").count() == 2
    assert page.locator(".advantages").count() > 0 and page.locator(".notice:visible").count() == 0


def test_a_comparison_shows_defaults_and_no_path_of_the_viewers(visit):
    rows = map(cells, visit("unlike").locator(".settings tr").all()[1:])
    assert {key: values[:2] for key, *values in rows} == {
        "model.name": ["nano", "acme/tiny"],
        "model.lora.rank": ["not set", "4"],
        "model.lora.alpha": ["not set", "32"],
        "model.lora.target_modules": ["not set", "[]"],
        "envs.0.options.size": ["4", "5"],
        "agent.top_k": ["null", "5"],
        "stages.rl.lr": ["0.0006", "0.0006"],
        "stages.rl.algorithm.clip_high": ["0.2", "0.3"],
    }


@pytest.mark.parametrize("name", ["hostile", "long", "bench", "judged", "unlike", "seeds", "young"])
def test_a_page_fits_a_phone(visit, name):
    page = visit(name)
    page.set_viewport_size(PHONE)
    page.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    widths = "cards => cards.map(card => card.scrollWidth - card.clientWidth)"
    assert set(page.locator(".card").evaluate_all(widths)) == {0}


def test_a_table_on_a_phone_keeps_its_title_and_labels_each_value(visit):
    page = visit("judged")
    page.set_viewport_size(PHONE)
    assert page.get_by_text("Rubric, from 0 to 100").is_visible()
    label = "cell => getComputedStyle(cell, '::before').content"
    assert page.locator('#scores [data-heading="failed"]').evaluate(label) == '"failed"'


def test_a_tap_on_a_phone_reads_a_chart_and_opens_an_episode(visit):
    page = visit("long")
    page.set_viewport_size(PHONE)
    part = chart(page, "format")
    part.locator("circle").first.tap(force=True)
    assert part.locator("output").inner_text() == "-0.2 at step 700, in validation"
    page.locator(".list button").last.tap()
    assert address_of(page).endswith("episode=test-2100.8") and "the hinge broke" in page.inner_text(".detail")


def test_a_click_is_drawn_at_its_place_on_the_screenshot(visit, root):
    worldloop.evaluate(Slides, "expert", episodes=1, controls=False, out=root / "clicks")
    page = visit((root / "clicks/report.html").as_uri())
    image, mark = (page.locator(f".screen {part}").first.bounding_box() for part in ("img", ".click"))
    centre = [(mark[at] + mark[side] / 2 - image[at]) / image[side] for at, side in (("x", "width"), ("y", "height"))]
    assert centre == pytest.approx([0.5, 0.25], abs=0.01)


def test_a_video_and_a_sound_play(visit, root):
    worldloop.evaluate(Clips, "expert", episodes=1, controls=False, out=root / "clips")
    page = visit((root / "clips/report.html").as_uri())
    first = page.locator(".video img").first.get_attribute("src")
    assert page.locator(".video input").first.bounding_box()["width"] > 60
    page.locator(".video button").first.click()
    page.get_by_text("0.50 of 0.75 s").wait_for()
    assert page.locator(".video img").first.get_attribute("src") != first
    assert page.locator(".video button").first.inner_text() == "Play"
    assert page.locator("audio").first.evaluate("async (sound) => (await sound.play(), sound.duration)") == 0.5


def test_the_scores_of_an_evaluation_say_that_it_looked_ahead(visit, root):
    evaluate("frozenlake", "expert", episodes=1, controls=False, out=root / "plans")
    run = RunFolder(root / "plans")
    write_report([run], run.path / "report.html", run.summary() | {"plans": {"count": 8, "choose": "vote"}})
    assert "test, 8 plans by vote" in visit("plans/report").inner_text("#scores")
