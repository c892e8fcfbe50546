"""TRL's process. It runs in an environment with no worldloop in it.

Settings: `route` (`own` or `rollout_func`), `micro_batch` in episodes, and `cache_implementation`.
"""

import tempfile
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from benchmarks.race import workloads
from benchmarks.race.job import Forcing, Job, Turns
from benchmarks.race.trl_rollout import rollout_with_kv_reuse
from benchmarks.race.workloads import REPLY_TOKENS, Seats, observation

RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<answer>",
            "close": "</answer>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


def environment_factory(job: Job) -> type:
    seats, sees = Seats(job.workload.group_size), job.workload.sees

    class Lake:
        def reset(self, task: int, **_: Any) -> None:
            self.task, self.member, self.turn = task, seats.take(task), 0

        def move(self) -> Any:
            """Takes a step."""
            self.turn += 1
            seen = observation(sees, self.task, self.member, self.turn)
            return [{"type": "image", "image": seen}] if sees else seen

    return Lake


def dataset(job: Job) -> datasets.Dataset:
    rows = []
    for task in (task for step in job.tasks for task in step):
        seen = observation(job.workload.sees, task, 0, 0)
        question = {"role": "user", "content": "" if job.workload.sees else seen}
        row = {"task": task, "prompt": [{"role": "system", "content": job.instructions}, question]}
        rows.append(row | ({"image": seen} if job.workload.sees else {}))
    return datasets.Dataset.from_list(rows)


def load(job: Job) -> tuple[Any, Any]:
    sees = hasattr(transformers.AutoConfig.from_pretrained(job.folder), "vision_config")
    processor = (transformers.AutoProcessor if sees else transformers.AutoTokenizer).from_pretrained(job.folder)
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.response_template = RESPONSE_TEMPLATE
    model_class = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = model_class.from_pretrained(job.folder, dtype=getattr(torch, job.dtype), use_kernels=False)
    force_replies(model, Forcing(tokenizer))
    if model.config.model_type == "idefics3":
        give_each_image_a_row(processor.image_processor)
    return model, processor


def force_replies(model: Any, forcing: Forcing) -> None:
    generate = model.generate

    def forced(*arguments: Any, **inputs: Any) -> Any:
        start = inputs["input_ids"].shape[1]

        def force(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            if (token := forcing.token_after(ids.shape[1] - start)) is None:
                return logits.index_fill_(1, forcing.banned.to(logits.device), -torch.inf)
            return logits.fill_(-torch.inf).index_fill_(1, ids.new_tensor([token]), 0.0)

        inputs.pop("token_type_ids", None)  # TRL adds it beside a tool's images, and SmolVLM refuses it
        inputs["generation_config"].max_new_tokens = REPLY_TOKENS
        return generate(*arguments, **inputs, logits_processor=[force])

    model.generate = forced


def give_each_image_a_row(image_processor: Any) -> None:
    """TRL passes a tool's images as one flat list, which SmolVLM's processor reads as a single episode's."""
    preprocess = image_processor.preprocess

    def in_rows(images: Any, *arguments: Any, **settings: Any) -> Any:
        if isinstance(images[0], list):
            return preprocess(images, *arguments, **settings)
        return {"pixel_values": preprocess([[image] for image in images], *arguments, **settings)["pixel_values"]}

    image_processor.preprocess = in_rows


def main(turns: Turns, out: str) -> None:
    job, workload, step = turns.job, turns.job.workload, {}
    model, processor = load(job)
    decoder = set(model.get_decoder().modules())
    layers = [name for name, module in model.named_modules() if module in decoder and type(module) is torch.nn.Linear]
    seats = Seats(workload.group_size)

    class Trainer(trl.GRPOTrainer):
        def _generate(self, prompts: list[Any]) -> Any:
            step["generated"] = super()._generate(prompts)
            step["sample_seconds"] = turns.seconds()
            return step["generated"]

    class TakeTurns(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turns.say(version=trl.__version__, threads=torch.get_num_threads())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds = turns.seconds()
            prompts, completions, masks, *_, images, _ = step.pop("generated")
            masks = masks or [[1] * len(ids) for ids in completions]
            sequences = [(a + b, [0] * len(a) + mask) for a, b, mask in zip(prompts, completions, masks, strict=True)]
            if images is None and workload.sees:  # rollout_func leaves them to the dataset
                images = [[observation(True, task, 0, 0)] for task in step["tasks"]]
            work = workloads.describe_step(sequences, [image for row in images or () for image in row])
            work["trainable"] = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
            turns.say(seconds=seconds, sample_seconds=step["sample_seconds"], peak_bytes=turns.peak_bytes(), work=work)

    def reward(task: list[int], **_: Any) -> list[float]:
        step["tasks"] = task
        return [workloads.reward(one, seats.take(one)) for one in task]

    route: dict[str, Any] = {}
    if job.settings["route"] == "rollout_func":
        route["rollout_func"] = lambda prompts, trainer: rollout_with_kv_reuse(job, prompts, trainer)
    elif workload.turns > 1:
        route["environment_factory"] = environment_factory(job)
    config = trl.GRPOConfig(
        output_dir=out,
        use_cpu=job.device == "cpu",
        bf16=job.dtype == "bfloat16",
        gradient_checkpointing=job.checkpointing,
        loss_type="dapo",
        beta=0.0,
        learning_rate=workloads.LEARNING_RATE,
        temperature=workloads.TEMPERATURE,
        num_generations=workload.group_size,
        per_device_train_batch_size=job.settings["micro_batch"],
        gradient_accumulation_steps=workload.episodes // job.settings["micro_batch"],
        max_completion_length=4096,
        max_tool_calling_iterations=workload.turns - 1,
        cache_implementation=job.settings.get("cache_implementation"),
        pad_to_multiple_of=None,
        max_steps=len(job.tasks),
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(
        model,
        reward,
        config,
        dataset(job),
        processing_class=processor,
        callbacks=[TakeTurns()],
        peft_config=peft.LoraConfig(r=workloads.RANK, lora_alpha=workloads.ALPHA, target_modules=layers),
        **route,
    ).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Turns(), folder)
