"""Scores policies that ignore FrozenLake's holes, Sokoban's dead ends, and all that navigation shows.

python -m benchmarks suite.blind
"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from random import Random
from statistics import fmean
from typing import Any

import numpy as np

from worldloop.envs import FrozenLake, Sokoban
from worldloop.envs.grid import MOVES, GridGame, neighbour, shortest_path
from worldloop.envs.navigation import Navigation
from worldloop.envs.sokoban import Position
from worldloop.reasoning.states.grid import Cell

HARD_LAKE = {"size": 5, "ice": 0.55, "min_solution": 6, "max_solution": 9}
HARD_ROOM = {"boxes": 3, "min_solution": 14, "max_solution": 15}  # with 5 turns
MOST_MOVES = GridGame.max_turns * GridGame.actions_per_turn
Lakes = dict[tuple[Cell, Cell], list[set[Cell]]]  # for each start and goal, the holes of each lake
DIRECTIONS = ("ahead", "left", "back", "right")  # in quarter turns to the left


def distance(one: Cell, other: Cell) -> int:
    return abs(one[0] - other[0]) + abs(one[1] - other[1])


def safest_path(size: int, start: Cell, goal: Cell, lakes: Sequence[set[Cell]]) -> tuple[int, set[Cell]]:
    """The most lakes that one path crosses, and its cells. A fall ends the episode, so there is no more to learn."""
    cells = itertools.product(range(size), repeat=2)
    safe = {cell: sum(1 << number for number, holes in enumerate(lakes) if cell not in holes) for cell in cells}
    best: tuple[int, set[Cell]] = (-1, set())

    def walk(path: list[Cell], crossing: int) -> None:
        nonlocal best
        if crossing.bit_count() <= best[0] or len(path) - 1 + distance(path[-1], goal) > MOST_MOVES:
            return
        if path[-1] == goal:
            best = crossing.bit_count(), set(path)
        for cell in sorted((neighbour(path[-1], move) for move in MOVES), key=partial(distance, goal)):
            if cell in safe and cell not in path:
                walk([*path, cell], crossing & safe[cell])

    walk([start], safe[start])
    return best


def blind_to_holes(options: Mapping[str, Any], count: int) -> tuple[float, float]:
    """Bounds on the best such policy: that of one sample, scored on another sample and on its own."""
    game, samples = FrozenLake(**{**options, "view": "text"}), list[Lakes]([defaultdict(list), defaultdict(list)])
    for seed in range(2 * count):
        game.reset(seed)
        samples[seed % 2][game.player, game.goal].append(game.holes)
    own, other = samples
    best = {ends: safest_path(game.size, *ends, own[ends]) for ends in {*own, *other}}
    crossed = sum(bool(path) and not path & holes for ends, (_, path) in best.items() for holes in other[ends])
    return crossed / count, sum(max(most, 0) for most, _ in best.values()) / count


def pushes_greedily(game: Sokoban, order: Sequence[str]) -> bool:
    """Always makes the nearest push that brings the boxes closer to the targets. Ties go by the `order` of moves."""

    def gap(boxes: frozenset[Cell]) -> int:
        return min(sum(map(distance, boxes, targets)) for targets in itertools.permutations(game.targets))

    def advance(position: Position, move: str) -> Position | None:
        after = game._pushed(position, order[list(MOVES).index(move)])
        return after if after[1] == position[1] or gap(after[1]) < gap(position[1]) else None

    position, left = (game.player, game.boxes), max(MOST_MOVES, game.max_solution)
    while position[1] != game.targets:
        if not (path := shortest_path(position, advance, lambda one, was=position[1]: one[1] != was, left)):
            return False
        for move in path:
            position, left = advance(position, move) or position, left - 1
    return True


def blind_to_dead_ends(options: Mapping[str, Any], count: int) -> tuple[float, float]:
    """That policy's score with the worst order of moves, and with the best."""
    game, wins = Sokoban(**{**options, "view": "text"}), []
    for seed in range(count):
        game.reset(seed)
        wins.append([pushes_greedily(game, order) for order in itertools.permutations(MOVES)])
    scores = list(map(fmean, zip(*wins, strict=True)))
    return min(scores), max(scores)


def room_graph(seeds: range) -> tuple[np.ndarray, np.ndarray]:
    """The free cells of all these rooms, by number: [rooms] starts, and [directions, cells] where each move leads.

    Cell 0 stands for every cell that wins.
    """
    game, starts, moves = Navigation(size=16), [], [[0] * len(DIRECTIONS)]
    for seed in seeds:
        game.reset(seed)
        cells = [cell for cell, steps in game.steps.items() if steps]
        numbers = dict.fromkeys(game.steps, 0) | {cell: len(moves) + place for place, cell in enumerate(cells)}
        starts.append(numbers[game.pose.cell])
        for pose in (game.pose._replace(cell=cell) for cell in cells):
            moves.append([numbers.get(pose.beside(way), numbers[pose.cell]) for way in range(len(DIRECTIONS))])
    return np.array(starts), np.array(moves).T


def route_wins(route: Sequence[int], cells: np.ndarray, moves: np.ndarray) -> float:
    for way in route:
        cells = moves[way, cells]
    return float(np.mean(cells == 0))


def blind_route(count: int, tries: int = 20_000) -> tuple[float, float, list[str]]:
    """One list of moves for all rooms, found by hill climbing: its score on other rooms and on its own, and itself."""
    own, other, random = room_graph(range(count)), room_graph(range(count, 2 * count)), Random(0)
    route, best = [0] * (Navigation.max_turns * Navigation.actions_per_turn), 0.0
    for _ in range(tries):
        changed = route.copy()
        del changed[random.randrange(len(route))]
        changed.insert(random.randrange(len(route)), random.randrange(len(DIRECTIONS)))
        if (score := route_wins(changed, *own)) >= best:
            route, best = changed, score
    return route_wins(route, *other), best, [DIRECTIONS[way] for way in route]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lakes", type=int, default=20_000)
    parser.add_argument("--rooms", type=int, default=300)
    parser.add_argument("--walks", type=int, default=2000, help="navigation's rooms")
    given = parser.parse_args()
    games = [(blind_to_holes, HARD_LAKE, given.lakes), (blind_to_dead_ends, HARD_ROOM, given.rooms)]
    for measure, harder, count in games:
        for options in ({}, harder):
            print(measure.__name__, options, "{:.3f} to {:.3f}".format(*measure(options, count)), flush=True)
    on_others, on_own, route = blind_route(given.walks)
    print(f"blind_route {on_others:.3f} to {on_own:.3f}:", *route)
