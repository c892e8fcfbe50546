# The tiny VLM learns to search a room for furniture, from pixels. Runs on a CPU, with no download.
seed: 0
model:
  name: nano
  nano: {patches: 8, corpus: 100}
envs:
  - name: navigation
    options: {size: 64, tasks: base}
agent:
  strategy: state_estimation
  context: turn
  max_tokens: 128
  temperature: 0.7
rewards: {task: 0.1, format: 0.05, state: 0, prediction: 0}
stages:
  # One move a turn, near the start, where the target is in view. The stated state names what each image shows.
  - name: sight
    kind: sft
    envs: [{name: navigation, actions_per_turn: 1, max_turns: 3}]
    expert_share: 0.9
    steps: 3000
    tasks_per_step: 12
    lr: 1.5e-3
    beta2: 0.95
    warmup: 20
    test: false
  - {name: warm_start, kind: sft, expert_share: 0.9, steps: 800, tasks_per_step: 12, lr: 1.5e-3, beta2: 0.95, warmup: 10, lr_decay: 0.97}
  - name: rl
    kind: rl
    steps: 80
    tasks_per_step: 32
    group_size: 4
    minibatch: 32
    lr: 4e-4
    output_lr: 4e-3
    warmup: 3
    lr_decay: 0.9
    algorithm: {name: gigpo, gamma_turn: 0.9}
evaluation:
  episodes: 500
  untrained: false
  every: 1940
  validation_episodes: 200
