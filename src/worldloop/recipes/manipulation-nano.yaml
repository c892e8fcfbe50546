# The tiny VLM learns to command the arm, on its four tasks. Runs on a CPU, with no download.
seed: 0
model:
  name: nano
  nano: {width: 128, patches: 8, corpus: 20, copying: true, split_numbers: true}
envs:
  - name: manipulation
    options: {size: 64}
agent:
  strategy: no_think
  context: turn
  max_tokens: 64
  temperature: 0.7
rewards:
  task: 0.1
  format: 0.05
stages:
  # An episode takes longer to simulate than to learn from, so each is learned from three times.
  - {name: copying, kind: sft, steps: 50, tasks_per_step: 128, minibatch: 8, ppo_epochs: 3, lr: 2e-3, beta2: 0.95, warmup: 2, lr_decay: 0.9, test: false}
  - {name: warm_start, kind: sft, steps: 36, tasks_per_step: 128, minibatch: 16, ppo_epochs: 3, lr: 2e-3, beta2: 0.95, warmup: 2, lr_decay: 0.95}
  - name: rl
    kind: rl
    steps: 20
    tasks_per_step: 16
    group_size: 4
    minibatch: 32
    lr: 1e-4
    warmup: 2
    lr_decay: 0.9
    algorithm: grpo
evaluation:
  episodes: 200
  untrained: false
  every: 43
  validation_episodes: 100
