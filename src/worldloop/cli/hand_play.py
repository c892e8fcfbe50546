"""Playing an environment from the keyboard."""

import asyncio
import itertools
import re
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from PIL import Image
from rich.text import Text

from worldloop.cli.console import output
from worldloop.clips import Audio, Video
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvHandle, EnvPool
from worldloop.episode import SUCCESS, Clip, Ending, Episode, Observation, Reply, State, Turn
from worldloop.reasoning.states.grid import GridState
from worldloop.reasoning.strategies import split_actions
from worldloop.rollout.play import act, one_by_one

_BOARD_COLUMNS, _IMAGE_COLUMNS = 48, 128
_TEXT_ROWS = 6


def play_by_hand(spec: EnvSpec, seed: int) -> Episode:
    # The keyboard is read between calls to the event loop, where Ctrl-C works at once.
    with asyncio.Runner() as runner, tempfile.TemporaryDirectory(prefix="worldloop-") as images:
        stack = AsyncExitStack()
        try:
            pool = runner.run(stack.enter_async_context(EnvPool()))
            return _play(runner, runner.run(stack.enter_async_context(pool.borrow(spec))), seed, Path(images))
        finally:
            runner.run(stack.aclose())


def _play(runner: asyncio.Runner, handle: EnvHandle, seed: int, images: Path) -> Episode:
    observation = runner.run(handle.reset(seed))
    output.print(handle.env.instructions)
    several = f'up to {handle.actions_per_turn} actions with "{handle.env.separator}" between them'
    output.print(f"Type {several if handle.actions_per_turn > 1 else 'an action'}. Ctrl-D stops.\n", style="dim")
    _show(observation, runner.run(handle.state()), images)
    turns: list[Turn] = []
    verdict, ending, success = "Out of turns", Ending.TURN_LIMIT, False
    while len(turns) < handle.max_turns:
        output.print(f"turn {len(turns) + 1}/{handle.max_turns}> ", end="")
        if not (line := _read_answer()):
            verdict, ending = "\nStopped", Ending.TRUNCATED
            break
        actions = split_actions(line, handle.actions_per_turn, handle.env.separator)
        outcome = runner.run(act(handle, observation, one_by_one(actions)))
        step, rewards = outcome.step, {"task": outcome.step.reward}
        turns.append(Turn(observation, Reply(line), actions=outcome.actions, rewards=rewards, results=outcome.results))
        observation = step.observation
        output.print()
        _show(observation, runner.run(handle.state()), images)
        output.print(f"reward {step.reward:g}" + ("" if step.valid else "; that was not a valid action"))
        if step.terminated or step.truncated:
            verdict, ending, success = "Success" if step.success else "Game over", Ending.TERMINATED, step.success
            break
    label, metric = handle.spec.label, handle.env.metric
    episode = Episode(label, seed, tuple(turns), ending, success, last_observation=observation, metric=metric)
    scored = "" if metric == SUCCESS else f" The {metric} is {episode.score:.3f}."
    output.print(f"{verdict}. Total reward {episode.reward:g}.{scored}")
    return episode


def _read_answer() -> str:
    """A line, or all the lines of a pasted element such as <svg>."""
    text = sys.stdin.readline()
    if (opened := re.match(r"\s*<(\w+)", text)) and not re.fullmatch(r"\s*<[^>]*/>\s*", text):
        while f"</{opened[1]}>" not in text and (more := sys.stdin.readline()):
            text += more
    return text


def _show(observation: Observation, state: State | None, images: Path) -> None:
    """An image is drawn in the terminal if it has the colours, and is written in full to a file."""
    board = isinstance(state, GridState) and bool(state.board and state.legend)
    for index, part in enumerate(observation.parts):
        if isinstance(part, str):
            output.print(part)
            continue
        if isinstance(part, Clip):
            output.print(f"[{part.kind}: {_saved(part, images / str(index))}]", style="dim")
            continue
        if output.color_system in ("256", "truecolor"):
            fitting = 2 * (output.height - _TEXT_ROWS) * part.width // part.height
            columns = _BOARD_COLUMNS if board else max(min(_IMAGE_COLUMNS, fitting), _BOARD_COLUMNS)
            output.print(_half_blocks(part, min(columns, output.width)), end="")
        elif state and board:
            output.print(state.describe("symbolic"))
        if not board:
            part.save(images / f"{index}.png")
            output.print(f"[image: {images / f'{index}.png'}]", style="dim")


def _saved(clip: Clip, stem: Path) -> Path:
    if isinstance(clip, Audio):
        (file := stem.with_suffix(".wav")).write_bytes(clip.wav())
        return file
    assert isinstance(clip, Video)
    lasting = [1000 * (end - start) for start, end in itertools.pairwise((*clip.times, clip.duration))]
    clip.frames[0].save(
        file := stem.with_suffix(".gif"), append_images=clip.frames[1:], save_all=True, duration=lasting
    )
    return file


def _half_blocks(image: Image.Image, width: int) -> Text:
    """Two pixels to a character: its foreground and its background."""
    rows = max(round(image.height * width / image.width / 2), 1)
    pixels = image.resize((width, 2 * rows), Image.Resampling.BOX).tobytes()
    colours = [pixels[start : start + 3].hex() for start in range(0, len(pixels), 3)]
    text = Text()
    for top in range(0, len(colours), 2 * width):
        for index in range(top, top + width):
            text.append("▀", f"#{colours[index]} on #{colours[index + width]}")
        text.append("\n")
    return text
