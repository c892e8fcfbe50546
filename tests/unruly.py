"""Environments that misbehave. They import no torch, so that their workers start quickly."""

import ctypes
import os
import resource
import subprocess
import threading
import time
from pathlib import Path

from worldloop import Env, Observation, Step


class Unruly(Env):
    """It fails on seed 2. Its instructions are its process's id, and that of any process that it has started."""

    def __init__(self, fault=None, note=None):
        self.fault, self.note = fault, note

    def reset(self, seed):
        self.due, self.instructions = self.fault if seed == 2 else None, str(os.getpid())
        ctypes.CDLL(None).puts(b"this must not reach the pipe")
        if self.due == "spin":
            self.instructions += f" {subprocess.Popen(['sleep', '600']).pid}"
        return Observation("Go.")

    def step(self, action):
        match self.due:
            case "segfault":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)
            case "exit":
                os._exit(3)
            case "spin":
                sum(range(10**15))  # in C, where not even a signal's handler runs
            case "sleep":
                Path(self.note).write_text(str(os.getpid()))
                time.sleep(600)
            case "raise":
                raise OSError("no")
        return Step(Observation("Done."), 1.0, True, success=True, info={"lock": threading.Lock()})

    def state(self):
        return threading.Lock() if self.due == "lock" else None

    def expert(self):
        return "go"

    def splits(self):
        return {"train": [0, 2], "validation": [3], "test": [4]}


class OneDisplay(Env):
    """Draws once, on pygame's display, and shows that again after the step."""

    instructions = "Look."

    def __init__(self):
        import pygame

        self.pygame = pygame

    def reset(self, seed):
        self.screen = self.pygame.display.set_mode((8, 8))
        self.screen.fill((seed % 256, 0, 0))
        return self.step("").observation

    def step(self, action):
        return Step(Observation(self.pygame.surfarray.array3d(self.screen)), terminated=True)
