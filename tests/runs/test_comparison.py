import json
import math
import re

import pytest

from tests.games import run_episodes, spec
from tests.runs.made_up import made_up_run
from worldloop import UsageError
from worldloop.rollout.scripted import SCRIPTED
from worldloop.runs import report
from worldloop.runs.comparison import arms_of, compare, folders_left_out, over_seeds
from worldloop.runs.folder import RunFolder, SweepFolder, runs_in
from worldloop.runs.report.curves import LEARNING, charts_of


def test_the_interval_is_students():
    # With two degrees of freedom the tables give 4.303, and these values have a standard deviation of 0.1.
    assert over_seeds([0.6, 0.7, 0.8])["interval"] == pytest.approx([0.7 - 0.2484, 0.7 + 0.2484], abs=1e-4)
    assert over_seeds([0.6]) == {"mean": 0.6, "interval": None, "values": [0.6]}
    assert over_seeds([0.6, 0.6])["interval"] is None
    assert math.isnan(over_seeds([0.6, math.nan])["mean"])


def test_an_interval_stays_within_what_is_possible_and_other_games_are_not_subtracted(tmp_path):
    runs = [
        made_up_run(tmp_path / f"{name}{seed}", score, f"seed={seed}", change)
        for name, change, scores in [
            ("a", "stages.rl.lr=1", (0.3, 0.7)),
            ("b", "stages.rl.lr=2", (0.7, 0.3)),
            ("c", "envs=[sokoban]", (0.5, 0.6)),
        ]
        for seed, score in enumerate(scores)
    ]
    comparison = compare(arms_of(runs))
    first, second, other = comparison["arms"]
    assert comparison["notes"] == ["c0, c1 has no difference from the first row, which had another test"]
    assert (first["score"]["interval"], second["difference"]["interval"]) == ([0, 1], [-1, 1])
    assert other["difference"] is None


def test_sweeps_in_one_folder_keep_their_arms_apart_and_an_empty_one_is_passed_over(tmp_path):
    for name in ("one", "two", "empty"):
        with (folder := SweepFolder(tmp_path / name)).claim("sweep"):
            folder.note_arms(["lr=1"])
    for name, steps in (("one", 4), ("two", 5)):
        made_up_run(tmp_path / name / "arms/lr=1/seed-0", 0.5, steps=steps)
    assert [arm.name for arm in arms_of(runs_in(tmp_path))] == ["one/lr=1", "two/lr=1"]
    with pytest.raises(UsageError, match="no run of the sweep"):
        runs_in(tmp_path / "empty")


def test_arms_are_told_apart_by_their_settings_and_compared_seed_by_seed(tmp_path):
    runs = [
        made_up_run(tmp_path / "a0", 0.2, "seed=0"),
        made_up_run(tmp_path / "b1", 0.9, "seed=1", "stages.rl.algorithm.name=grpo"),
        made_up_run(tmp_path / "a1", 0.6, "seed=1", "memory.train_tokens=99"),
        made_up_run(tmp_path / "b2", 0.1, "seed=2", "stages.rl.algorithm.name=grpo", finished=False),
        made_up_run(tmp_path / "again", 0.3, "seed=0"),
    ]
    first, second, repeat = compare(arms_of(runs))["arms"]
    assert [(arm["name"], arm["seeds"], arm["unfinished"]) for arm in (first, second, repeat)] == [
        ("a0, a1", [0, 1], 0),
        ("b1, b2", [1], 1),
        ("again", [0], 0),
    ]
    assert second["settings"] == {"stages.rl.algorithm.name": "grpo"}
    assert first["difference"] is None and second["difference"]["values"] == [pytest.approx(0.3)]
    assert [first[name]["mean"] for name in ("score", "before", "rl_episodes")] == [0.4, 0.1, 40]


def test_folders_that_give_no_row_are_named_with_the_reason(tmp_path):
    made_up_run(tmp_path / "old/study/a", 0.5)
    (tmp_path / "notes").mkdir()
    with (swept := SweepFolder(tmp_path / "swept")).claim("sweep"), RunFolder(tmp_path / "starting").claim("train"):
        swept.note_arms(["lr=1", "lr=2"])
    made_up_run(tmp_path / "swept/arms/lr=1/seed-0", 0.5)
    assert folders_left_out([RunFolder(tmp_path)], runs_in(tmp_path)) == [
        "Left out of the table, as not yet begun: starting, lr=2",
        "Left out of the table, as holding runs that lie too deep (name such a folder itself): old",
    ]


def test_a_setting_that_two_runs_reach_in_different_ways_is_no_difference(tmp_path):
    runs = [
        made_up_run(tmp_path / "a", 0.5, "stages.rl.algorithm=dapo"),
        made_up_run(tmp_path / "b", 0.5, "stages.rl.algorithm={name: grpo, clip_high: 0.28}", "envs.0.options.size=4"),
    ]
    assert [arm["settings"] for arm in compare(arms_of(runs))["arms"]] == [
        {"stages.rl.algorithm.name": name} for name in ("dapo", "grpo")
    ]


def test_a_lone_run_joins_a_sweeps_arm_and_seeds_that_were_extended_are_named_by_their_steps(tmp_path):
    runs = [
        made_up_run(tmp_path / "lone", 0.5, "seed=5"),
        made_up_run(tmp_path / "arms/a/seed-0", 0.5, "seed=0", steps=8),
        made_up_run(tmp_path / "arms/a/seed-1", 0.5, "seed=1"),
        made_up_run(tmp_path / "arms/b/seed-0", 0.5, "seed=0", "memory.train_tokens=99"),
    ]
    for order in (runs[1:] + runs[:1], [runs[0], runs[2], runs[1], runs[3]]):
        assert {arm["name"]: arm["seeds"] for arm in compare(arms_of(order))["arms"]} == {
            "a,stages.rl.steps=8": [0],
            "a,stages.rl.steps=4": [1, 5],
            "b": [0],
        }


def test_an_arm_with_two_versions_of_a_file_names_their_seeds(tmp_path):
    game, runs = tmp_path / "game.py", []
    for seed in (0, 1):
        game.write_text(f"from worldloop.envs import FrozenLake  # {seed}\n")
        runs.append(made_up_run(tmp_path / f"a/seed-{seed}", 0.5, f"seed={seed}", f"envs=['{game}:FrozenLake']"))
    assert compare(arms_of(runs))["notes"] == [
        "These runs had 2 different versions of game.py: seed 0 of a; seed 1 of a"
    ]


def test_a_band_runs_from_the_lowest_seed_to_the_highest(tmp_path):
    runs = [made_up_run(tmp_path / str(seed), score, f"seed={seed}") for seed, score in enumerate((0.2, 0.4, 0.9))]
    (series,) = charts_of(arms_of(runs), LEARNING)[0]["series"]
    assert series["line"] == [[1 + n, *(pytest.approx(top * n / 4) for top in (0.5, 0.2, 0.9))] for n in (1, 2, 3, 4)]
    assert series["dots"] == [[5, 0.5, 0.2, 0.9]]


def test_a_long_runs_page_holds_a_fair_sample_and_stays_small(tmp_path, monkeypatch):
    run = made_up_run(tmp_path, 1.0, steps=4000)
    episodes = run_episodes(SCRIPTED["expert"], spec("frozenlake", view="text"), range(20))
    for step in range(10, 310, 10):
        run.episodes.save(step, "test" if step == 290 else "train", episodes, "natural")

    def page(most, most_bytes):
        monkeypatch.setattr(report, "MOST_EPISODES", most)
        monkeypatch.setattr(report, "MOST_EPISODE_BYTES", most_bytes)
        report.write_report([run], run.report_file)
        return json.loads(re.search(r'id="data">(.*?)</script>', run.report_file.read_text("utf-8"))[1])

    data = page(40, 10**9)
    steps = [episode["step"] for episode in data["runs"][0]["episodes"]]
    assert 30 <= len(steps) <= 40 and sorted(set(steps)) == [10, 70, 130, 190, 250, 290, 300]
    line = data["learning"][0]["series"][0]["line"]
    assert len(line) == 200 and line[0][4:] == [2, 21, 1 / 4000, 20 / 4000, 21]
    assert line[0][:2] == [11.5, pytest.approx(10.5 / 4000)]
    assert len(json.dumps(page(600, 200_000)["runs"][0]["episodes"])) < 200_000
