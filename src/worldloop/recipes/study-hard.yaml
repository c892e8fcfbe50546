# The base of the study on harder lakes, which a policy that is blind to holes seldom crosses.
extends: study
model:
  name: nano
  nano: {patches: 5}
envs:
  - name: frozenlake
    options: {tile: 16, size: 5, ice: 0.55, min_solution: 6, max_solution: 9}
stages:
  # Random moves almost never cross such a lake, so the warm start has more of the expert, and shorter ways too.
  - name: warm_start
    kind: sft
    envs: [{name: frozenlake, options: {min_solution: 4}}]
    expert_share: 0.75
    steps: 3000
    tasks_per_step: 16
    lr: 2e-3
    beta2: 0.95
    warmup: 20
    lr_decay: 0.9
  - name: rl
    kind: rl
    steps: 40
    tasks_per_step: 64
    group_size: 2
    minibatch: 32
    lr: 2e-4
    output_lr: 2e-3
    critic_lr: 3e-3
    warmup: 3
    lr_decay: 0.9
    algorithm: {name: bi_level_ppo, gamma_turn: 0.9, lam_turn: 0.8, value_weight: 3, critic_warmup: 8}
evaluation: {controls: false, every: 1000, validation_episodes: 200}
