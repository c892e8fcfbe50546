"""Generated icons: a motif of a few shapes, on a backdrop, in a square of 64."""

import math
from collections.abc import Callable, Sequence
from random import Random

_COLOURS = (
    "red",
    "orange",
    "gold",
    "green",
    "teal",
    "royalblue",
    "navy",
    "purple",
    "hotpink",
    "brown",
    "black",
    "gray",
)
_PALE = ("lightblue", "lightgreen", "pink", "khaki", "lavender", "wheat")

Motif = Callable[[Random, int, str, str], str]
"""From a radius and two colours to shapes around the point (32, 32)."""


def _circle(x: float, y: float, radius: float, fill: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{radius:.0f}" fill="{fill}"/>'


def _rect(x: float, y: float, width: float, height: float, fill: str, corner: int = 0) -> str:
    rounded = f' rx="{corner}"' if corner else ""
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}"{rounded} fill="{fill}"/>'


def _polygon(r: int, corners: Sequence[tuple[float, float]], fill: str) -> str:
    points = " ".join(f"{32 + r * x:.0f},{32 + r * y:.0f}" for x, y in corners)
    return f'<polygon points="{points}" fill="{fill}"/>'


def _stroke(path: str, colour: str, width: int) -> str:
    return f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _ring_of(count: int, radii: Sequence[float]) -> list[tuple[float, float]]:
    angles = [2 * math.pi * index / count for index in range(count)]
    return [(radii[i % len(radii)] * math.sin(a), -radii[i % len(radii)] * math.cos(a)) for i, a in enumerate(angles)]


def _house(random: Random, r: int, main: str, other: str) -> str:
    wide, door = r * random.uniform(1.1, 1.6), 32 + r * random.uniform(-0.45, 0.05)
    roof = _polygon(r, [(-1, -0.1), (0, -1), (1, -0.1)], other)
    return (
        _rect(32 - wide / 2, 32 - 0.15 * r, wide, r, main) + roof + _rect(door, 32 + 0.3 * r, 0.4 * r, 0.55 * r, other)
    )


def _tree(random: Random, r: int, main: str, other: str) -> str:
    wide = random.uniform(0.55, 0.8)
    crowns = [_circle(32, 32 - 0.3 * r, wide * r, main), _polygon(r, [(-wide, 0.5), (0, -1), (wide, 0.5)], main)]
    return _rect(32 - 0.15 * r, 32, 0.3 * r, r, other) + random.choice(crowns)


def _face(random: Random, r: int, main: str, other: str) -> str:
    eyes = "".join(_circle(32 + side * 0.35 * r, 32 - 0.3 * r, 0.14 * r, other) for side in (-1, 1))
    mouth = f"M{32 - r // 2} {32 + r // 3}q{r // 2} {random.choice((-5, 0, 6, 10))} {r} 0"
    return _circle(32, 32, r, main) + eyes + _stroke(mouth, other, 3)


def _star(random: Random, r: int, main: str, other: str) -> str:
    star = _polygon(r, _ring_of(2 * random.randint(4, 6), (1, random.uniform(0.4, 0.6))), main)
    return star + random.choice(["", _circle(32, 32, 0.2 * r, other)])


def _badge(random: Random, r: int, main: str, other: str) -> str:
    tick = f"M{32 - r // 2} 32l{r // 3} {r // 3}l{2 * r // 3} {-2 * r // 3}"
    marks = [tick, f"M{32 - r // 2} 32h{r}M32 {32 - r // 2}v{r}", f"M{32 - r // 2} 32h{r}"]
    return _polygon(r, _ring_of(random.randint(5, 8), (1,)), main) + _stroke(random.choice(marks), other, 4)


def _arrow(random: Random, r: int, main: str, other: str) -> str:
    shaft, (cos, sin) = random.uniform(0.2, 0.4), random.choice(((1, 0), (0, 1), (-1, 0), (0, -1)))
    corners = [(-1, -shaft), (0.1, -shaft), (0.1, -0.8), (1, 0), (0.1, 0.8), (0.1, shaft), (-1, shaft)]
    return _polygon(r, [(x * cos - y * sin, x * sin + y * cos) for x, y in corners], main)


def _chart(random: Random, r: int, main: str, other: str) -> str:
    heights = [round(r * random.uniform(0.4, 1.7)) for _ in range(3)]
    return "".join(
        _rect(32 + r * (0.62 * index - 0.85), 32 + round(0.8 * r) - height, 0.46 * r, height, (main, other)[index % 2])
        for index, height in enumerate(heights)
    )


def _clock(random: Random, r: int, main: str, other: str) -> str:
    (x1, y1), (x2, y2) = random.sample(_ring_of(12, (r,)), 2)
    hands = f"M{32 + 0.45 * x1:.0f} {32 + 0.45 * y1:.0f}L32 32L{32 + 0.7 * x2:.0f} {32 + 0.7 * y2:.0f}"
    return _circle(32, 32, r, main) + _circle(32, 32, r - 4, "white") + _stroke(hands, other, 3)


def _boat(random: Random, r: int, main: str, other: str) -> str:
    sail = _polygon(r, [(0, -1), (random.choice((-0.8, 0.8)), 0.25), (0, 0.25)], other)
    return _polygon(r, [(-1, 0.4), (1, 0.4), (0.6, 0.85), (-0.6, 0.85)], main) + sail


def _lock(random: Random, r: int, main: str, other: str) -> str:
    half = round(r * random.uniform(0.35, 0.5))
    shackle = _stroke(f"M{32 - half} 30v{-r // 4}a{half} {half} 0 0 1 {2 * half} 0v{r // 3}", other, 4)
    return shackle + _rect(32 - 0.75 * r, 29, 1.5 * r, r, main, 3) + _circle(32, 29 + r / 2, 3, other)


_MOTIFS: Sequence[Motif] = (_house, _tree, _face, _star, _badge, _arrow, _chart, _clock, _boat, _lock)


def icon(seed: int) -> str:
    random = Random(seed)
    pale = random.choice(_PALE)
    backdrop = random.choice(["", _circle(32, 32, 30, pale), _rect(3, 3, 58, 58, pale, random.choice((0, 10)))])
    motif = random.choice(_MOTIFS)(random, random.randint(16, 22 if backdrop else 28), *random.sample(_COLOURS, 2))
    return f'<svg viewBox="0 0 64 64">{backdrop}{motif}</svg>'
