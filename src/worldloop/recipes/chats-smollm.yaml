# SmolLM2-135M learns your own chat files by SFT, with LoRA. Add envs.chats.options.data=FILE.
seed: 0
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: fastest
  lora: {rank: 16}
envs:
  - name: chats
agent:
  max_context: 2048  # A longer chat is truncated, and counted.
stages:
  - {kind: sft, passes: 3, tasks_per_step: 8, lr: 3e-4, warmup: 5, lr_schedule: cosine}
evaluation:
  every: 20
