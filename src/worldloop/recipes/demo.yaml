# A tiny VLM learns FrozenLake from pixels, with world-model reasoning. Minutes on a CPU, with no download.
seed: 0
model: nano
envs:
  - name: frozenlake
    options: {tile: 32}
agent:
  strategy: world_modeling
  representation: natural
  context: turn
  max_tokens: 80
  temperature: 0.7
rewards:
  task: 0.1
  format: 0.05
  state: 0.1
  prediction: 0.1
  shaping: mean
  repetition: 0.01
stages:
  # True statements around moves that are random in 93% of the turns. It teaches the format, sight and physics.
  - name: warm_start
    kind: sft
    expert_share: 0.07
    steps: 1500
    tasks_per_step: 16
    lr: 2e-3
    beta2: 0.95
    warmup: 20
    lr_decay: 0.9
  - name: rl
    kind: rl
    # It trains on lakes with more holes than those that it is tested on.
    env_defaults: {frozenlake: {ice: 0.68, min_solution: 2}}
    steps: 120
    tasks_per_step: 64
    group_size: 2
    minibatch: 32
    lr: 6e-4
    # The last layer can tie a move to the words before it long before the others do.
    output_lr: 5e-3
    critic_lr: 3e-3
    warmup: 5
    lr_decay: 0.95
    algorithm:
      name: bi_level_ppo
      gamma_turn: 0.9
      lam_turn: 0.8
      value_weight: 3
      hindsight: 1
evaluation:
  episodes: 500
  untrained: false
  every: 300
  validation_episodes: 128
