"""A frozen vision tower's features for the images of tables, kept on the disk from run to run."""

import hashlib
import json
import logging
import os
import uuid
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from worldloop.episode import FROM_TABLE, ImageSpan
from worldloop.models.cpu import tower_weights
from worldloop.models.modalities import PROCESSORS

log = logging.getLogger(__name__)

# What saving a model changes in its configuration, and what only the text model reads.
_NOT_THE_TOWERS = {"text_config", "_name_or_path", "architectures", "dtype", "transformers_version"}


class FeatureCache:
    """A disk cache with one file for each image, in a folder that is named by all that the features depend on.

    Processes may share it. Once the folder holds `megabytes`, nothing more is added: in epochs over a larger table,
    replacing the oldest file would lose every image before its next use.
    """

    def __init__(self, model: Any, processor: Any, dtype: torch.dtype, megabytes: int) -> None:
        self._model, self._processor, self._dtype, self._limit = model, processor, dtype, megabytes * 2**20
        self._adding = True

    def get(self, span: ImageSpan, device: torch.device) -> dict[str, Tensor] | None:
        if not span.image.info.get(FROM_TABLE):
            return None
        try:
            return {name: tensor.to(device) for name, tensor in load(self._file(span).read_bytes()).items()}
        except (OSError, SafetensorError):  # A missing or damaged file is encoded and written again.
            return None

    def put(self, span: ImageSpan, tensors: dict[str, Tensor]) -> None:
        if not self._adding or not span.image.info.get(FROM_TABLE):
            return
        content, partial = save(tensors), self.folder / f"{uuid.uuid4()}.partial"
        try:
            if self._bytes + len(content) > self._limit:
                raise OSError("it has reached memory.image_disk_mb")
            self.folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(self._file(span))
            self._bytes += len(content)
        except OSError as error:
            self._adding = False
            log.warning("no more image features are kept in %s: %s", self.folder, error.strerror or error)

    @cached_property
    def folder(self) -> Path:
        parts = [getattr(self._processor, name) for name in PROCESSORS.values() if hasattr(self._processor, name)]
        settings = [_tower_settings(self._model.config.to_dict()), *(part.to_dict() for part in parts)]
        computed_by = [str(self._dtype), self._model.device.type, transformers.__version__]
        digest = hashlib.sha256(json.dumps([settings, computed_by], sort_keys=True, default=str).encode())
        for weight in tower_weights(self._model):
            digest.update(weight.detach().cpu().float().contiguous().numpy().data)
        root = Path(os.environ.get("WORLDLOOP_CACHE") or "~/.cache/worldloop").expanduser()
        return root / "image_features" / digest.hexdigest()[:16]

    @cached_property
    def _bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))

    def _file(self, span: ImageSpan) -> Path:
        return self.folder / f"{span.digest:016x}.safetensors"


def _tower_settings(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _NOT_THE_TOWERS}
    return {key: _tower_settings(value) if isinstance(value, dict) else value for key, value in kept.items()}
