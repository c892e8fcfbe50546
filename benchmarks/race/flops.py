"""The arithmetic that a step needs, and how fast this machine does arithmetic. A multiply and an add are two FLOPs."""

import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from worldloop.models.logprobs import Sample
from worldloop.models.policy_model import PolicyModel
from worldloop.models.shared_prefix import lay_out
from worldloop.models.vision import pixel_inputs


class Counts(NamedTuple):
    tokens: int  # distinct prefixes
    pairs: int  # of a token and one that it attends to
    predictions: int  # tokens that a reply token follows


def count(network: PolicyModel, samples: Sequence[Sample]) -> Counts:
    """By a plain walk that shares nothing with the trainer's own trees."""
    prefixes: dict[tuple[int, int], int] = {}
    pairs, picked = 0, set()
    for sample in samples:
        node, targets = -1, set(sample.targets.tolist())
        for depth, key in enumerate(lay_out(network, sample.tokens).keys[:-1].tolist(), start=1):
            pairs += depth * ((node, key) not in prefixes)
            node = prefixes.setdefault((node, key), len(prefixes))
            if depth in targets:
                picked.add(node)
    return Counts(len(prefixes), pairs, len(picked))


def needed(network: PolicyModel, samples: Sequence[Sample]) -> dict[str, float]:
    """For LoRA over a frozen model: each distinct prefix and image once, and logits only for reply tokens.

    Sampling is a forward pass. Learning is another, and a backward pass with no gradient for frozen weights.
    """
    tokens, pairs, predictions = count(network, samples)
    layers = [module for module in network.model.get_decoder().modules() if isinstance(module, torch.nn.Linear)]
    frozen, adapter = (
        2 * tokens * sum(layer.weight.numel() for layer in layers if layer.weight.requires_grad == trained)
        for trained in (False, True)
    )
    attention = 4 * pairs * network.width * network.config.num_hidden_layers
    head = 2 * predictions * network.head.weight.numel()
    pictures = {picture for sample in samples for picture in sample.tokens.image_spans}
    images = len(pictures) * _tower(network, next(iter(pictures)).image.size) if pictures else 0
    return {
        "sampling": frozen + adapter + attention + head + images,
        "learning": 2 * (frozen + head) + 3 * (adapter + attention),
    }


@functools.cache
def _tower(network: PolicyModel, size: tuple[int, int]) -> int:
    """One image's, as torch counts them. It sees inside attention only with the plain kernel."""
    pixels = pixel_inputs(network.renderer.process_images([[Image.new("RGB", size, "teal")]]))
    with torch.no_grad(), network.autocast(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network.model.base_model.get_image_features(**{key: value.to(network.device) for key, value in pixels.items()})
    return counter.get_total_flops()


def matrix_rate(device: str, dtype: str) -> float:
    """FLOPs a second: the best of 20 products of large square matrices, in the type that the trainers compute in."""
    size = 2048 if device == "cpu" else 8192
    left, right, out = torch.randn(3, size, size, dtype=getattr(torch, dtype), device=device)
    times = []
    for _ in range(20):
        began = time.perf_counter()
        torch.mm(left, right, out=out)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)
