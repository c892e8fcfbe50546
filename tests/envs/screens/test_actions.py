import pytest
from hypothesis import given
from hypothesis import strategies as st

from worldloop.envs.screens.inputs import read_events
from worldloop.reasoning.screen_actions import points_in, read_calls, rescaled

SCREEN = (1280, 720)


def events(action):
    return [(event.kind, getattr(event.value, "keysym", event.value)) for event in read_events(action, SCREEN)[0]]


CLICK = [("move", (3, 4)), ("down", ("left", 1)), ("up", ("left", 1))]
SAVE = [("key_down", "Control_L"), ("key_down", "s"), ("key_up", "s"), ("key_up", "Control_L")]


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("pyautogui.click(3, 4)", CLICK),
        ("```python\nimport pyautogui\npyautogui.click(x=3.2, y=4, duration=1)\n```", CLICK),
        ("pyautogui.click((3, 4))", CLICK),
        ('{"name": "click", "arguments": {"x": 3, "y": 4}}', CLICK),
        ("pyautogui.doubleClick(3, 4)", [*CLICK, ("down", ("left", 2)), ("up", ("left", 2))]),
        ("pyautogui.dragTo(3, 4)", [CLICK[1], CLICK[0], CLICK[2]]),
        ("pyautogui.hotkey('ctrl', 's')", SAVE),
        ('{"name": "hotkey", "arguments": {"keys": ["CTRL", "s"]}}', SAVE),
        ("pyautogui.scroll(-3)", [("wheel", (0, 3))]),
        ("pyautogui.write('a;b'); time.sleep(2); DONE; pyautogui.click()", [("type", "a;b"), ("sleep", 2)]),
    ],
)
def test_calls_become_events_and_are_written_back(action, expected):
    assert events(action) == expected == events("; ".join(call.code for call in read_calls(action)))


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("import os", "only calls"),
        ("__import__('os').system('id')", "only calls"),
        ("pyautogui.screenshot('a.png')", "no function"),
        ("pyautogui.click(1 + 1, 2)", "plain numbers"),
        ("pyautogui.click(1280, 0)", "on the screen"),
        ("pyautogui.click(1e999, 0)", "on the screen"),
        ("pyautogui.click(1, 2, x=1)", "click takes"),
        ("pyautogui.click(1, 2, 10**9)", "plain numbers"),
        ("pyautogui.click(1, 2, 999999)", "whole number"),
        ("pyautogui.press('exec')", "no key"),
        ("pyautogui.write('\\0')", "cannot be typed"),
        ("time.sleep(99)", "more than 5"),
        ("(" * 4000, "not Python"),
        ("", "from 1 to"),
    ],
)
def test_anything_else_is_refused(action, cause):
    with pytest.raises(ValueError, match=cause):
        events(action)


@pytest.mark.parametrize(
    ("action", "moved"),
    [
        ("pyautogui.click(500, 999, button='right')", "pyautogui.click(640, 719, button='right')"),
        ("pyautogui.scroll(-2, 0, 500)", "pyautogui.scroll(-2, 0, 360)"),
        ('{"action_type": "click", "x": 500, "y": 0}', '{"action_type": "click", "x": 640, "y": 0}'),
        ("click_at(500, 500)", "click_at(640, 360)"),
        *((same, same) for same in ("click(3)", "write('1, 2')", "Up", '{"x": "a", "y": 1}')),
    ],
)
def test_points_move_from_a_grid_to_the_screen(action, moved):
    assert rescaled(action, (1000, 1000), SCREEN) == moved


@given(st.integers(0, 1279), st.integers(0, 719), st.integers(20, 3000))
def test_a_point_comes_back_within_a_cell_of_the_grid(x, y, side):
    there = rescaled(f"pyautogui.click({x}, {y})", SCREEN, (side, side))
    ((back_x, back_y),) = points_in(rescaled(there, (side, side), SCREEN))
    assert abs(back_x - x) <= 640 / side + 1 and abs(back_y - y) <= 360 / side + 1 and back_x < 1280 and back_y < 720
