"""A room as a MuJoCo model."""

import math
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from random import Random
from typing import Any

from PIL import Image

from worldloop.envs.camera import load_mujoco, render
from worldloop.envs.navigation.furniture import box, dial, glowing, shaded
from worldloop.envs.navigation.rooms import EYE_HEIGHT, FIELD_OF_VIEW, Pose, Room, on_wall

_HEIGHT = 2.7
_WALLS = ("e6dcc8", "cfdcd4", "cfd9e6", "ecd9cf", "e4e0b8", "dcd3e4")
_FLOORS = ("b98b5a", "9a6c44", "cfa873", "8c8378")
_ACCENTS = ("a84a44", "3f6f9a", "4f8a6a", "c9973c", "7a5f96")
_PLANK = 0.35
_CAMERA = threading.Lock()

_FRAME = """<mujoco>
  <compiler eulerseq="zyx"/>
  <size memory="256K"/>
  <statistic extent="10" center="0 0 0"/>
  <visual>
    <quality shadowsize="0" offsamples="4" numslices="16" numstacks="8" numquads="1"/>
    <headlight ambient=".57 .56 .54" diffuse=".1 .1 .1" specular="0 0 0"/>
    <map znear="0.005" zfar="2"/>
  </visual>
  <default>
    <geom contype="0" conaffinity="0"/>
    <light directional="true" castshadow="false" specular="0 0 0"/>
  </default>
  <asset><material name="glow" emission="0.45"/></asset>
  <worldbody>
    <camera fovy="{field_of_view}"/>
    <light dir=".55 .3 -.75" diffuse=".33 .32 .3"/>
    <light dir="-.35 -.65 -.5" diffuse=".3 .3 .32"/>
    <light dir="-.3 .25 1" diffuse=".25 .25 .25"/>
    {bodies}
  </worldbody>
</mujoco>"""


class Scene:
    """A room's images. Its model is compiled for the first of them, since many rooms are never shown."""

    def __init__(self, room: Room) -> None:
        self.room = room

    @cached_property
    def compiled(self) -> tuple[Any, Any]:
        """MuJoCo's model and data."""
        mujoco = load_mujoco()
        data = mujoco.MjData(model := mujoco.MjModel.from_xml_string(mjcf(self.room)))
        mujoco.mj_kinematics(model, data)
        return model, data

    def view(self, pose: Pose, size: int) -> Image.Image:
        mujoco, angles = load_mujoco(), [math.radians(90 * pose.facing), 0.0, math.radians(90 + pose.pitch)]
        with _CAMERA:
            model, data = self.compiled
            model.cam_pos[0] = (*pose.position, EYE_HEIGHT)
            mujoco.mju_euler2Quat(model.cam_quat[0], angles, "zyx")
            mujoco.mj_camlight(model, data)
            return render(model, data, "navigation", size)


def mjcf(room: Room) -> str:
    random = Random(room.style)
    bodies = [*_shell(room, random), *_decoration(room, random)]
    for piece in room.pieces:
        shadow = box(0, 0, 0.012, piece.kind.width + 0.06, piece.kind.depth + 0.06, 0.002, "00000038")
        bodies.append(_placed(piece.x, piece.y, piece.facing, [shadow, *piece.kind.draw(random)], piece.kind.name))
    return _FRAME.format(field_of_view=FIELD_OF_VIEW, bodies="".join(bodies))


def _placed(x: float, y: float, facing: int, shapes: Iterable[str], name: str = "") -> str:
    return f'<body name="{name}" pos="{x} {y} 0" euler="{90 * facing} 0 0">{"".join(shapes)}</body>'


def _shell(room: Room, random: Random) -> Iterator[str]:
    width, depth, paint, wood = room.width, room.depth, random.choice(_WALLS), random.choice(_FLOORS)
    for plank in range(int(width / _PLANK) + 1):
        colour = shaded(wood, random.uniform(0.9, 1.08))
        yield box((plank + 0.5) * _PLANK, depth / 2, -0.02, _PLANK + 0.002, depth, 0.02, colour)
    yield box(width / 2, depth / 2, _HEIGHT, width, depth, 0.02, "ffffff")
    rug = random.choice(_ACCENTS)
    for layer, colour in enumerate((rug, "e8dfc8", shaded(rug, 1.15))):
        yield box(width / 2, depth / 2, 0.003 * layer, 2.4 - 0.2 * layer, 1.8 - 0.2 * layer, 0.003, colour)
    for facing in range(4):
        length = depth if facing % 2 else width
        wall = [box(0, -0.05, 0, length + 0.2, 0.1, _HEIGHT, paint)]
        wall += [box(0, 0, z, length, 0.04, height, "f6f4ee") for z, height in ((0, 0.1), (_HEIGHT - 0.08, 0.08))]
        yield _placed(*on_wall(width, depth, facing, 0.5, (0, 0)), facing, wall)


def _decoration(room: Room, random: Random) -> Iterator[str]:
    """Yields a door, windows and paintings, where the walls are free."""
    taken: list[tuple[float, float]] = []
    for draw in (_door, _window, _window, _painting, _painting):
        for _ in range(12):
            facing = random.randrange(4)
            x, y = on_wall(room.width, room.depth, facing, random.uniform(0.05, 0.95), (1.6, 0))
            in_the_way = [piece for piece in room.pieces if draw is _door or piece.kind.height >= 1]
            crowded = any(abs(x - other[0]) + abs(y - other[1]) < 1.7 for other in taken)
            if not crowded and all(piece.gap_to(x, y) > 0.8 for piece in in_the_way):
                taken.append((x, y))
                yield _placed(x, y, facing, draw(random))
                break


def _door(random: Random) -> Iterator[str]:
    yield box(0, 0, 0, 1.0, 0.05, 2.12, "f6f4ee")
    yield box(0, 0.01, 0, 0.84, 0.05, 2.04, "d8d2c4")
    yield from (box(0, 0.02, z, 0.56, 0.04, height, "c6bfae") for z, height in ((0.2, 0.65), (1.05, 0.8)))
    yield dial(0.34, 0.05, 0.98, 0.035, "b8923a")


def _window(random: Random) -> Iterator[str]:
    curtain = random.choice(_ACCENTS)
    yield box(0, 0, 1.0, 1.2, 0.05, 1.25, "ffffff")
    yield glowing(box(0, 0.01, 1.06, 1.08, 0.04, 1.13, "a9d8f5"))
    yield glowing(box(0, 0.015, 1.06, 1.08, 0.04, 0.3, "8cc47c"))
    yield box(0, 0.02, 1.0, 0.04, 0.05, 1.25, "ffffff")
    yield box(0, 0.02, 1.62, 1.2, 0.05, 0.04, "ffffff")
    yield from (box(x, 0.02, 0.9, 0.22, 0.06, 1.45, curtain) for x in (-0.66, 0.66))


def _painting(random: Random) -> Iterator[str]:
    ground, figure = random.sample(_ACCENTS, 2)
    yield box(0, 0, 1.45, 0.8, 0.04, 0.6, "3a2c20")
    yield box(0, 0.01, 1.49, 0.72, 0.03, 0.52, "f2ead6")
    yield box(0, 0.015, 1.53, 0.64, 0.03, 0.18, ground)
    yield dial(random.uniform(-0.2, 0.2), 0.025, 1.84, 0.08, figure)
