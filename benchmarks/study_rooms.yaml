# The base of the study on harder Sokoban rooms. study_hard.py gives it the file of their levels.
extends: study-hard
model:
  name: nano
  nano: {patches: 6}
envs:
  - {name: "benchmarks.rooms:StoredRooms", options: {tile: 12}}
agent:
  max_tokens: 200
stages:
  # Levels with shorter solutions are quick to generate, so half of the tasks are new ones of that kind.
  - name: warm_start
    kind: sft
    envs:
      - {name: "benchmarks.rooms:StoredRooms"}
      - {name: sokoban, options: {tile: 12, boxes: 3, min_solution: 8, max_solution: 15}, max_turns: 5}
    expert_share: 0.95
    steps: 3000
    tasks_per_step: 16
    lr: 2e-3
    beta2: 0.95
    warmup: 20
    lr_decay: 0.9
  - name: rl
    kind: rl
    steps: 32
    tasks_per_step: 32
    group_size: 2
    minibatch: 32
    lr: 2e-4
    output_lr: 2e-3
    critic_lr: 3e-3
    warmup: 3
    lr_decay: 0.9
    algorithm: {name: bi_level_ppo, gamma_turn: 0.9, lam_turn: 0.8, value_weight: 3, critic_warmup: 8}
evaluation: {episodes: 300, validation_episodes: 100, every: 500}
