"""Reads the image that a table's cell holds or names."""

import base64
import binascii
import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from worldloop.records.skips import Unusable

ANIMATED = "worldloop_animated"
MAX_PIXELS = 64_000_000
MAX_BYTES = 64_000_000
# Not all that Pillow knows: it hands some, such as EPS, to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_NOUNS = {"image": "an image", "video": "a video", "audio": "a sound"}
_IMAGE_NAME = re.compile(r"\.(?:png|jpe?g|webp|gif|bmp|tiff?)\W*$", re.IGNORECASE)
_BASE64 = re.compile(r"data:[^,]{0,100};base64,|(?=iVBORw0KGgo|/9j/|R0lGOD|UklGR)")


def looks_like_image(cell: Any) -> bool:
    if isinstance(cell, list | dict):
        return any(map(looks_like_image, cell.values() if isinstance(cell, dict) else cell[:1]))
    if isinstance(cell, bytes):
        return cell.startswith((b"\x89PNG", b"\xff\xd8"))
    return isinstance(cell, str) and bool(_BASE64.match(cell) or _IMAGE_NAME.search(cell[-12:]))


def source_of(cell: Any, folder: Path, kind: str = "image") -> bytes | Path:
    """Returns the bytes or the file of an image, or of that `kind` of clip. A relative path starts from `folder`."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path") or cell.get(kind) or cell.get("url")
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str):
        raise Unusable(f"{_NOUNS[kind]} that is neither a path nor bytes", f"{cell!r:.40}")
    if encoded := _BASE64.match(cell):
        try:
            return base64.b64decode(cell[encoded.end() :])
        except (binascii.Error, ValueError):
            raise Unusable(f"{_NOUNS[kind]} in Base64 that is damaged") from None
    if re.match("https?://", cell, re.IGNORECASE):
        raise Unusable(f"{_NOUNS[kind]} at a web address, which is never fetched", "download it, and give its path")
    return folder / Path(cell.strip().removeprefix("file://").replace("\\", "/")).expanduser()


def content_of(source: bytes | Path, kind: str = "image", most_bytes: int = MAX_BYTES) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        if not source.is_file():
            raise Unusable(f"{_NOUNS[kind]} file that is missing", f"{source}; image_folder says where paths start")
        if source.stat().st_size > most_bytes:
            raise Unusable(f"{_NOUNS[kind]} file of more than {most_bytes:,} bytes", str(source))
        return source.read_bytes()
    except (OSError, ValueError) as error:
        raise Unusable(f"{_NOUNS[kind]} file that cannot be read", str(error)[:200]) from None


def open_image(content: bytes, name: str = "") -> Image.Image:
    """Decodes an image's first frame, upright and with 8 bits to a channel. `info[ANIMATED]` says if it has more."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        animated = getattr(image, "is_animated", False) and image.format != "MPO"  # A camera's JPEG has previews.
        image = ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise Unusable(f"an image of more than {MAX_PIXELS:,} pixels", name) from None
    except Exception:  # Each of Pillow's decoders has errors of its own.
        raise Unusable(f"an image that is damaged, or is none of {', '.join(_FORMATS)}", name) from None
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, which turns a 16-bit image white.
        values = np.nan_to_num(np.asarray(image, dtype=float))
        white = 65535 if image.mode.startswith("I;16") else next((n for n in (1, 255) if values.max() <= n), 65535)
        image = Image.fromarray((values / white * 255).round().clip(0, 255).astype(np.uint8))
    image.info[ANIMATED] = animated
    return image
