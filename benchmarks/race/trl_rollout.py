"""The best `rollout_func` that we could write for TRL from the public calls of transformers and peft.

It merges the adapter, runs each group's prompt and image once, and keeps a static KV cache from turn to turn.
"""

from typing import Any

import torch
import transformers

from benchmarks.race.job import Job
from benchmarks.race.workloads import REPLY_TOKENS, observation


@torch.no_grad()
def rollout_with_kv_reuse(job: Job, prompts: list[Any], trainer: Any) -> dict[str, Any]:
    model, processor, size = trainer.model, trainer.processing_class, job.workload.group_size
    tokenizer = getattr(processor, "tokenizer", processor)

    def glue(task: int, member: int, turn: int) -> list[int]:
        message = {"role": "user", "content": observation(False, task, member, turn)}
        text = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
        return tokenizer.encode("\n" + text, add_special_tokens=False)

    inputs = processor.apply_chat_template(
        prompts[::size], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    ids, tasks = inputs["input_ids"].repeat_interleave(size, 0), job.tasks[trainer.state.global_step]
    start, mask = ids.shape[1], []
    model.eval()
    model.merge_adapter()
    per_token = inputs.keys() & {"input_ids", "attention_mask", "mm_token_type_ids"}
    cache = model(
        **{**inputs, **{key: inputs[key][:, :-1] for key in per_token}}, logits_to_keep=1, use_cache=True
    ).cache
    cache.batch_repeat_interleave(size)
    if job.settings.get("cache_implementation") == "static":
        length = start + job.workload.turns * REPLY_TOKENS + (job.workload.turns - 1) * len(glue(0, 0, 1))
        cache, grown = transformers.StaticCache(model.config, max_cache_len=length), cache
        for index, layer in enumerate(grown.layers):
            cache.update(layer.keys, layer.values, index)
        del grown
    settings = transformers.GenerationConfig(**trainer.generation_kwargs | {"cache_implementation": None})
    for turn in range(job.workload.turns):
        if turn:
            seen = ids.new_tensor([glue(task, member, turn) for task in tasks for member in range(size)])
            ids, mask = torch.cat([ids, seen], 1), mask + [0] * seen.shape[1]
        ids = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), cache=cache, generation_config=settings
        )
        mask += [1] * REPLY_TOKENS
    model.unmerge_adapter()
    model.train()
    return {
        "prompt_ids": ids[:, :start].tolist(),
        "completion_ids": ids[:, start:].tolist(),
        "logprobs": None,
        "env_mask": [mask] * len(ids),
    }
