"""Draws SVG with resvg, in a process that is killed past its share of time or memory."""

import asyncio
import contextlib
import io
import json
import os
import re
import resource
import signal
import unicodedata
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image, ImageFont

from worldloop.envs.children import Child, ChildDied, Parent
from worldloop.envs.svg.cleaning import Refused, cleaned, sized
from worldloop.errors import EnvError
from worldloop.lazy import import_extra

MAX_TEXT = 1_000_000
CPU_SECONDS = 1.0
MEMORY_BYTES = 2**30


@dataclass(frozen=True)
class Drawing:
    """`source` is the cleaned document."""

    source: str
    picture: Image.Image


class Easel:
    """Draws one document at a time, on white."""

    def __init__(self, size: int) -> None:
        import_extra("resvg", "svg")
        self.size = size
        self._child: Child | None = None
        self._turn = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._child:
            await self._child.stop()

    async def draw(self, text: str) -> Drawing:
        if len(text) > MAX_TEXT:
            raise Refused(f"it is longer than {MAX_TEXT:,} characters")
        async with self._turn:
            child = self._child = self._child if self._child and self._child.alive else await _ready_child()
            try:
                answer = await child.ask(json.dumps([text, self.size]).encode())
            except ChildDied as death:
                if death.code in (-signal.SIGKILL, -signal.SIGTERM):  # not the drawing's doing
                    raise EnvError(f"the process that draws {death}") from None
                raise Refused("it takes too much time or memory to draw") from None
        header, _, png = answer.partition(b"\n")
        if not png:
            raise Refused(json.loads(header))
        return Drawing(json.loads(header), Image.open(io.BytesIO(png), formats=("PNG",)).convert("RGB"))


async def _ready_child() -> Child:
    """Once it has drawn something, a later death is the fault of the document at hand."""
    child = await Child.start(__name__)
    try:
        await child.ask(json.dumps(["<svg/>", 16]).encode())
    except ChildDied as death:
        raise EnvError(f"the process that draws {death} as it started") from None
    return child


def main() -> None:
    parent, resvg = Parent(), import_extra("resvg", "svg")
    options, font = resvg.usvg.Options.default(), ImageFont.load_default(12)
    if isinstance(font, ImageFont.FreeTypeFont):  # Pillow's own, so that text looks the same on every machine
        options.load_font_data(font.font_bytes)
        options.font_family = font.getname()[0]
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a panic is the agent's news, and not the user's
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    while request := parent.receive():
        # Time on the processor, unlike time on the clock, is the same on a busy machine.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            said, png = _draw(resvg, options, *json.loads(request))
        except Refused as refusal:
            said, png = str(refusal), b""
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.answer(json.dumps(said).encode() + b"\n" + png)


def _draw(resvg: Any, options: Any, text: str, size: int) -> tuple[str, bytes]:
    source = cleaned(unicodedata.normalize("NFC", text))
    # resvg leaves out text whose font it lacks. Unknown properties are ignored, and the default font is used.
    document = re.sub(r"\bfont-family(?=\s*[=:])", "no-font-family", sized(source, size))
    try:
        tree = resvg.usvg.Tree.from_str(document, options)
        return source, bytes(resvg.render(tree, (1, 0, 0, 0, 1, 0), bg_size=(size, size), bg_color=(255,) * 4))
    except BaseException as error:  # A panic in Rust is not an Exception.
        raise Refused(f"it cannot be drawn: {str(error).rpartition('value: ')[2][:200]}") from None
