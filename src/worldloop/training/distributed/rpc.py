"""The learner's processes. The first one runs the loop, and sends each of the others commands that it answers."""

import atexit
import io
import os
import pickle
import socket
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, Self

import torch
import torch.distributed as dist
from PIL import Image

from worldloop.episode import Clip, ImageSpan, Screenshot
from worldloop.errors import RunError, UsageError, first_line
from worldloop.models.loading import device_kind
from worldloop.recipes.schema import Recipe

DISMISS = "dismiss"
RESUME = "Run the same command to go on from the last checkpoint."
_IDLE = timedelta(days=30)  # the first rank may record for days, and its death ends the wait at once


class LostRank(RunError):
    """What a rank sees when another one has failed."""


class _Images:
    """Pickles commands so that each rank gets each image of a step once, and compressed."""

    def __init__(self) -> None:
        self.step = self.bytes_sent = 0
        self._compressed: dict[int, bytes] = {}
        self._sent: set[tuple[int, int]] = set()
        self._received: dict[int, ImageSpan] = {}

    def begin(self, step: int) -> None:
        """Forgets the images of another step."""
        if step != self.step:
            self.step, self.bytes_sent, self._compressed, self._sent, self._received = step, 0, {}, set(), {}

    def dumps(self, command: object, rank: int) -> bytes:
        images = self

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> object:
                return images._reference(value, rank) if isinstance(value, ImageSpan) else None

        Pickler(file := io.BytesIO()).dump(command)
        return file.getvalue()

    def loads(self, message: bytes) -> Any:
        images = self

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> ImageSpan:
                return images._span(*reference)

        return Unpickler(io.BytesIO(message)).load()

    def _reference(self, span: ImageSpan, rank: int) -> tuple[Any, ...]:
        if (rank, span.digest) in self._sent:
            return (span.digest,)
        self._sent.add((rank, span.digest))
        if isinstance(span.image, Screenshot | Clip):
            self.bytes_sent += len(pickle.dumps(span.image))
            return span.digest, span.length, span.image
        if span.digest not in self._compressed:
            self._compressed[span.digest] = zlib.compress(span.image.tobytes(), level=1)
        image, pixels = span.image, self._compressed[span.digest]
        self.bytes_sent += len(pixels)
        return span.digest, span.length, image.mode, image.size, image.info, pixels

    def _span(self, digest: int, *content: Any) -> ImageSpan:
        if content and isinstance(content[1], Screenshot | Clip):
            self._received[digest] = ImageSpan(content[1], digest, content[0])
        elif content:
            length, mode, size, info, pixels = content
            (image := Image.frombytes(mode, size, zlib.decompress(pixels))).info = info
            self._received[digest] = ImageSpan(image, digest, length)
        return self._received[digest]


class Ranks:
    """Commands and replies between the ranks. As a context on the first rank, it dismisses the others at the end."""

    def __init__(self, kind: str) -> None:
        self.rank, self.size, self.kind = dist.get_rank(), dist.get_world_size(), kind
        self._commands: Any = dist.new_group(backend="gloo", timeout=_IDLE)
        self._owing: list[int] = []
        self._images = _Images()
        self.broken = False

    def end_step(self) -> int:
        """Lets the ranks forget the step's images. Returns the bytes of those that were sent."""
        sent = self._images.bytes_sent
        self._images.begin(self._images.step + 1)
        return sent

    def send(self, name: str, arguments: Sequence[tuple[Any, ...]] = ()) -> None:
        """Sends a command with each rank's own `arguments`, as far as they go, or else with none to all ranks."""
        self.replies()
        for rank, own in enumerate(arguments or [()] * (self.size - 1), start=1):
            with self.in_step(f"learner rank {rank}"):
                dist.send_object_list([self._images.step, self._images.dumps((name, own), rank)], rank, self._commands)
            self._owing.append(rank)

    def replies(self) -> list[Any]:
        """Waits for the replies of the ranks that were sent a command, and raises the first error among them."""
        replies: list[Any] = []
        while self._owing:
            with self.in_step(f"learner rank {self._owing[0]}"):
                dist.recv_object_list(box := [b""], self._owing.pop(0), device=torch.device("cpu"))
            replies.append(pickle.loads(box[0]))
        for error in (reply for reply in replies if isinstance(reply, Exception)):
            raise error
        return replies

    def recv(self) -> tuple[str, tuple[Any, ...]]:
        box: list[Any] = [None, None]
        with self.in_step("learner rank 0"):
            dist.recv_object_list(box, 0, self._commands)
        self._images.begin(box[0])
        return self._images.loads(box[1])

    def reply(self, result: object = None) -> None:
        with self.in_step("learner rank 0"):
            dist.send_object_list([packed(result)], 0, device=torch.device("cpu"))

    @contextmanager
    def in_step(self, peer: str = "another learner rank") -> Iterator[None]:
        """Guards work that other ranks wait for. After any failure in it, they are out of step for good."""
        if self.broken:
            raise LostRank(f"the learner's ranks are out of step. {RESUME}")
        try:
            yield
        except BaseException as error:
            self.broken = True
            if isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo" in str(error).lower()):
                raise LostRank(f"{peer} has died, or has not answered within cluster.timeout. {RESUME}") from error
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release(DISMISS)

    def drain(self) -> None:
        """Waits for answers that no longer matter, without hiding the error that has led here."""
        with suppress(RunError, UsageError):
            self.replies()

    def release(self, command: str) -> None:
        """Has the others end their work, if they still can."""
        self.drain()
        with suppress(LostRank):
            self.send(command)
        self.drain()


def packed(result: object) -> bytes:
    try:
        return pickle.dumps(result)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        fix = "keep only plain data in an environment's states and in its steps' info"
        return pickle.dumps(UsageError(f"an episode cannot be sent to the learner ({first_line(error)}); {fix}"))


def join(kind: str, timeout: float, on_one_machine: bool, **rendezvous: Any) -> Ranks:
    if on_one_machine and "lo" in dict(socket.if_nameindex()).values():
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **rendezvous)
    return Ranks(kind)


def torchruns_ranks() -> tuple[int, int]:
    """This process's rank, and how many `torchrun` has started."""
    return (int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))) if "RANK" in os.environ else (0, 1)


def join_torchrun(recipe: Recipe) -> Ranks | None:
    """Joins the ranks that `torchrun` started, or returns None if this process is not one of several."""
    if (size := torchruns_ranks()[1]) == 1:
        return None
    recipe.cluster.check_torchrun(size)
    if ":" in recipe.model.device:
        raise UsageError("each rank takes a GPU of its own; set model.device to cuda or auto")
    return _joined(device_kind(recipe.model.device), recipe.cluster.timeout)


@cache
def _joined(kind: str, timeout: float) -> Ranks:
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if kind == "cuda":
        if here > (gpus := torch.cuda.device_count()):
            raise UsageError(
                f"{here} ranks need a GPU each, and there are {gpus}; start fewer, or set model.device=cpu"
            )
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    ranks = join(kind, timeout, here == int(os.environ["WORLD_SIZE"]))
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() and not ranks.broken else None)
    return ranks
