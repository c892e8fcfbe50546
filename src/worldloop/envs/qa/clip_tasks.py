"""Generated questions that cannot be answered from one frame of a video, or without a sound."""

import random
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from worldloop.clips import Audio, Video
from worldloop.envs.options import require
from worldloop.envs.qa.env import Question, QuestionEnv
from worldloop.envs.qa.grading import AnswerKey
from worldloop.envs.qa.shapes import COLOURS
from worldloop.text import prompt

_DIRECTIONS = (("left", "right"), ("up", "down"))
_RATE = 16_000
_SLOT_SECONDS = 0.16


class Motion(QuestionEnv):
    """Say which way a ball moves in a generated video, in one turn.

    A ball moves diagonally, and comes back in at the edge opposite to the one that it leaves by. So every place is
    equally likely in each frame, and the video played backwards is as likely a task, with the opposite answer.

    Args:
        frames: The frames, at 2 a second, from 2 to 64.
        size: The side of a frame in pixels, from 32 to 1024.
    """

    def __init__(self, frames: int = 4, size: int = 64) -> None:
        require("frames", frames, 2, 64)
        require("size", size, 32, 1024)
        self.frames, self.size = frames, size

    def ask(self, seed: int) -> Question:
        generator = random.Random(seed)
        colour, axis = generator.choice(list(COLOURS)), generator.randrange(2)
        start = [generator.randrange(32) for _ in range(2)]  # in 32nds of a side
        velocity = [generator.choice((-3, -2, 2, 3)) for _ in range(2)]
        places = [[at + step * index for at, step in zip(start, velocity, strict=True)] for index in range(self.frames)]
        video = Video([self._draw(colour, *place) for place in places], fps=2)
        self._answers = words = _DIRECTIONS[axis]
        text, key = prompt("envs", "motion", one=words[0], other=words[1]), words[velocity[axis] > 0]
        # A path is held out, whatever its colour and whichever axis is asked about.
        return Question(f"{start} {velocity}", text, [], AnswerKey("text", [key]), " or ".join(words), clips=[video])

    def guesses(self) -> Sequence[str]:
        return self._answers

    def _draw(self, colour: str, x: int, y: int) -> Image.Image:
        frame, unit = Image.new("RGB", (self.size, self.size), "white"), self.size / 32
        for centre in ((unit * (x % 32 + a), unit * (y % 32 + b)) for a in (-32, 0, 32) for b in (-32, 0, 32)):
            ImageDraw.Draw(frame).circle(centre, 5 * unit, COLOURS[colour])
        return frame


class Beeps(QuestionEnv):
    """Count the beeps in a generated sound, in one turn.

    They come at random times and pitches, over noise, and every sound is equally long.

    Args:
        most: The most beeps, from 2 to 20. There is at least one.
    """

    def __init__(self, most: int = 4) -> None:
        require("most", most, 2, 20)
        self.most = most

    def ask(self, seed: int) -> Question:
        generator, slots, length = np.random.default_rng(seed), self.most + 2, round(_SLOT_SECONDS * _RATE)
        samples = generator.normal(0, 0.02, slots * length)
        chosen = sorted(generator.permutation(slots)[: generator.integers(1, self.most + 1)].tolist())
        notes = generator.integers(0, 36, len(chosen)).tolist()  # semitones above 300 Hz
        for slot, note in zip(chosen, notes, strict=True):
            start = slot * length + generator.integers(length // 4)
            tone = np.sin(2 * np.pi * 300 * 2 ** (note / 12) * np.arange(length // 2) / _RATE)
            samples[start : start + len(tone)] += generator.uniform(0.2, 0.6) * np.hanning(len(tone)) * tone
        key, audio = AnswerKey("number", [str(len(chosen))]), Audio(samples, _RATE)
        return Question(f"{chosen} {notes}", prompt("envs", "beeps"), [], key, clips=[audio])

    def guesses(self) -> Sequence[str]:
        return [str(count) for count in range(1, self.most + 1)]
