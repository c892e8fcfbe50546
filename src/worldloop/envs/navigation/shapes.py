"""MuJoCo's primitives as MJCF text, in metres. x runs across a piece, y towards its front, and z is a shape's base.

Angles are in the scene's order: about z, then y, then x.
"""

Colour = str
"""Six hexadecimal digits, or eight with an opacity."""


def _geom(kind: str, size: tuple[float, ...], centre: tuple[float, ...], colour: Colour, more: str = "") -> str:
    rgba = " ".join(f"{value / 255:.2f}" for value in bytes.fromhex(colour.ljust(8, "f")))
    sizes, place = (" ".join(f"{value:.3f}" for value in values) for values in (size, centre))
    return f'<geom type="{kind}" size="{sizes}" pos="{place}" rgba="{rgba}" {more}/>'


def box(x: float, y: float, z: float, width: float, depth: float, height: float, colour: Colour) -> str:
    return _geom("box", (width / 2, depth / 2, height / 2), (x, y, z + height / 2), colour)


def glowing(shape: str) -> str:
    return shape.replace("/>", 'material="glow"/>')


def post(x: float, y: float, z: float, radius: float, height: float, colour: Colour) -> str:
    return _geom("cylinder", (radius, height / 2), (x, y, z + height / 2), colour)


def dial(x: float, y: float, z: float, radius: float, colour: Colour) -> str:
    """A disc that faces the front, with its centre at z."""
    return _geom("cylinder", (radius, 0.01), (x, y, z), colour, 'euler="0 0 90"')


def blob(centre: tuple[float, ...], radii: tuple[float, ...], colour: Colour, tilt: float = 0, turn: float = 0) -> str:
    """An ellipsoid, turned about the vertical and then tilted, in degrees."""
    return _geom("ellipsoid", radii, centre, colour, f'euler="{turn:.0f} {tilt:.0f} 0"')


def legs(x: float, y: float, width: float, depth: float, height: float, colour: Colour) -> list[str]:
    corners = [(x + across * width / 2, y + along * depth / 2) for across in (-1, 1) for along in (-1, 1)]
    return [box(*corner, 0, 0.05, 0.05, height, colour) for corner in corners]


def shaded(colour: Colour, factor: float) -> Colour:
    return bytes(min(round(value * factor), 255) for value in bytes.fromhex(colour)).hex()
