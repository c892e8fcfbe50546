import json

from tests.quick_runs import quick
from worldloop import load_recipe
from worldloop.recipes.loading import dump_recipe
from worldloop.recipes.schema import EnvSettings
from worldloop.training.preflight import dry_run

BASE = "envs=[{name: frozenlake, workers: 4, timeout: 9, max_turns: 2, options: {tile: 8}}]"


def settings_of(recipe):
    (spec,) = recipe.stage_specs(recipe.stages[1])
    return spec.workers, spec.timeout, spec.max_turns, spec.options


def test_a_stage_may_set_a_value_back_to_its_default_and_that_is_stored(tmp_path):
    recipe = load_recipe("demo", [BASE, "stages.rl.envs=[{name: frozenlake, workers: 0, options: {size: 5}}]"])
    (tmp_path / "stored.yaml").write_text(dump_recipe(recipe))
    assert (
        settings_of(recipe) == settings_of(load_recipe(tmp_path / "stored.yaml")) == (0, 9, 2, {"tile": 8, "size": 5})
    )


def test_a_stage_that_does_not_inherit_starts_from_the_defaults():
    recipe = load_recipe("demo", [BASE, "stages.rl.envs=[{name: frozenlake, inherit: false}]"])
    assert settings_of(recipe) == (0, 300, None, {})


def test_the_defaults_that_the_first_release_stored_still_stand_for_the_recipes_own_values():
    stored = json.dumps([EnvSettings(name="frozenlake").model_dump()])
    assert settings_of(load_recipe("demo", [BASE, f"stages.rl.envs={stored}"])) == (4, 9, 2, {"tile": 8})


def test_the_demo_trains_on_whatever_environments_and_options_it_is_given():
    def trained_on(*overrides):
        recipe = load_recipe("demo", overrides)
        return {spec.name: spec.options for spec in recipe.stage_specs(recipe.stages[1])}

    assert trained_on() == {"frozenlake": {"tile": 32, "ice": 0.68, "min_solution": 2}}
    assert trained_on("envs=[sokoban]") == {"sokoban": {}}
    mixed = trained_on("envs=[sokoban, {name: frozenlake, options: {ice: 0.9}}]")
    assert mixed == {"sokoban": {}, "frozenlake": {"ice": 0.9, "min_solution": 2}}


def test_defaults_for_a_misspelt_environment_get_a_warning_and_those_for_an_absent_one_do_not(caplog):
    dry_run(quick("stages.rl.env_defaults={frozenlkae: {ice: 0.6}, navigation: {size: 32}}"))
    (warning,) = (message for message in caplog.messages if "env_defaults" in message)
    assert '"frozenlkae"' in warning and 'did you mean "frozenlake"' in warning
