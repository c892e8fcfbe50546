"""The process of release 15f68f7's sampler, which has to be on the path. A line in is a batch of prompts.

Arguments: a model's folder, the tokens in a reply, the device, the type, and `memory.sample_tokens`.
"""

import asyncio
import json
import sys

import torch

from worldloop.episode import Message, Observation, Tokens
from worldloop.models.base import Request, Sampling
from worldloop.models.loading import load_network

from worldloop.models.sampler import Sampler  # isort: skip
from worldloop.recipes.schema import MemorySettings, ModelSettings


async def main(folder: str, length: str, device: str, dtype: str, budget: str) -> None:
    memory = MemorySettings(sample_tokens=int(budget))
    network = await load_network(ModelSettings(name=folder, device=device, dtype=dtype), memory, training=False)
    network.chat.stop_ids = frozenset()
    network.chat.encode = lambda messages, _: Tokens(tuple(json.loads(messages[0].content.text)))
    sampler, sampling = Sampler(network, memory), Sampling(int(length), 1.0)
    for line in sys.stdin:
        prompts = [Message("user", Observation(json.dumps(prompt))) for prompt in json.loads(line)]
        with sampler.serving(network, 0):
            done = await asyncio.gather(*(sampler.reply(Request([one], sampling, i)) for i, one in enumerate(prompts)))
        torch.cuda.empty_cache()
        print(json.dumps([len(reply.trace.ids) for reply in done]), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
