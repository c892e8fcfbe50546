# SmolVLM2-256M-Video with LoRA on the video task, by RL alone. It downloads 1 GB, and its settings are untuned.
seed: 0
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  dtype: fastest
  lora: {rank: 16, alpha: 32}
  # At the model's own 512 px, a video has four times as many patches to encode.
  processor:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
envs: [motion]
agent: {strategy: raw, max_tokens: 6, temperature: 1.0}
stages:
  - {kind: rl, steps: 20, tasks_per_step: 8, group_size: 8, lr: 2e-4, warmup: 2, algorithm: rloo}
evaluation: {episodes: 64, every: 0}
