# The tiny VLM learns Sokoban from pixels. Runs on a CPU, with no download.
seed: 0
model:
  name: nano
  nano: {patches: 6}
envs:
  - name: sokoban
    options: {tile: 24}
agent:
  strategy: world_modeling
  representation: natural
  context: turn
  max_tokens: 48
  temperature: 0.7
rewards:
  task: 0.1
  format: 0.05
  state: 0.1
  prediction: 0.1
  repetition: 0.01
stages:
  - name: warm_start
    kind: sft
    expert_share: 0.5
    steps: 500
    tasks: 16
    lr: 2e-3
    beta2: 0.95
    warmup: 20
    lr_decay: 0.9
  - name: rl
    kind: rl
    steps: 30
    tasks: 128
    minibatch: 32
    lr: 2e-4
    warmup: 5
    lr_decay: 0.8
    algorithm:
      name: bi_level_ppo
      gamma_turn: 0.9
evaluation:
  episodes: 500
  untrained: false
  every: 50
  validation_episodes: 128
