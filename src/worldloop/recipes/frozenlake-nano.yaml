# The tiny VLM learns to get round FrozenLake's holes: the demo, for longer, and with more of the expert. Runs on a CPU.
extends: demo
stages:
  # Both stages train on lakes with more holes than those that it is tested on.
  - name: warm_start
    kind: sft
    env_defaults: {frozenlake: {ice: 0.68, min_solution: 2}}
    expert_share: 0.25
    steps: 2500
    tasks_per_step: 16
    lr: 2e-3
    beta2: 0.95
    warmup: 20
    lr_decay: 0.9
  - name: rl
    kind: rl
    env_defaults: {frozenlake: {ice: 0.68, min_solution: 2}}
    steps: 200
    tasks_per_step: 64
    group_size: 2
    minibatch: 32
    lr: 5e-4
    output_lr: 5e-3
    critic_lr: 3e-3
    warmup: 5
    lr_decay: 0.95
    algorithm: {name: bi_level_ppo, gamma_turn: 0.9, lam_turn: 0.8, value_weight: 3, hindsight: 1}
evaluation: {every: 900, validation_episodes: 200}
