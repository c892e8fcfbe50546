"""A small puzzle of your own: `worldloop play examples/key_and_door.py:KeyAndDoor`."""

import random

from worldloop import Env, Observation, Step

SIZE = 4
CELLS = [(row, column) for row in range(SIZE) for column in range(SIZE)]
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


class KeyAndDoor(Env):
    instructions = "You are P. Pick up the key K, and then walk to the door D. Move up, down, left or right."
    actions = tuple(MOVES)
    max_turns = 4
    actions_per_turn = 3

    def reset(self, seed: int) -> Observation:
        self.player, key, self.door = random.Random(seed).sample(CELLS, 3)
        self.key: tuple[int, int] | None = key
        return self.observe()

    def step(self, action: str) -> Step:
        if action.lower() not in MOVES:
            return Step(self.observe(), valid=False)
        down, right = MOVES[action.lower()]
        if (cell := (self.player[0] + down, self.player[1] + right)) in CELLS:
            self.player = cell
        found = self.player == self.key
        if found:
            self.key = None
        escaped = self.key is None and self.player == self.door
        return Step(self.observe(), reward=0.5 * found + 1.0 * escaped, terminated=escaped, success=escaped)

    def observe(self) -> Observation:
        symbols = {self.door: "D", self.key: "K", self.player: "P"}
        rows = (" ".join(symbols.get((row, column), "_") for column in range(SIZE)) for row in range(SIZE))
        return Observation("\n".join(rows))

    def state(self) -> dict[str, tuple[int, int] | None]:
        """Named positions are all that the WorldModeling Reward needs."""
        return {"player": self.player, "key": self.key, "door": self.door}

    def task_key(self) -> str:
        """Puzzles with this key and door are all for training, all for validation or all for the test."""
        return f"key {self.key} door {self.door}"

    def expert(self) -> str:
        row, column = self.key or self.door
        if row != self.player[0]:
            return "down" if row > self.player[0] else "up"
        return "right" if column > self.player[1] else "left"
