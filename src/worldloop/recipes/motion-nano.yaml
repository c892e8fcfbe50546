# A tiny model is trained to say which way a ball moves in a video, with no download.
seed: 0
model:
  name: nano
  nano: {width: 64, layers: 2, corpus: 40}
envs: [{name: motion, options: {size: 32}}]
agent: {strategy: raw, max_tokens: 4, temperature: 1.0}
stages:
  # It teaches the four words. After 50 steps, greedy decoding already knows the direction.
  - {name: warm_start, kind: sft, steps: 30, tasks_per_step: 16, lr: 1e-3, beta2: 0.95, warmup: 10}
  - name: rl
    kind: rl
    steps: 150
    tasks_per_step: 32
    group_size: 4
    lr: 7e-4
    beta2: 0.95
    warmup: 5
    lr_decay: 0.8
    # Without the KL term it settles on one answer for a question before it has learned to see.
    algorithm: {name: rloo, kl_coef: 0.1, kl_in: loss}
evaluation: {episodes: 400, untrained: false, every: 90, validation_episodes: 200}
