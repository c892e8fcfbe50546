# The tiny VLM learns Sokoban from pixels. Runs on a CPU.
extends: study
model:
  name: nano
  nano: {patches: 6}
envs:
  - name: sokoban
    options: {tile: 24}
agent:
  strategy: free_think  # with world_modeling and GiGPO, success stayed below 0.7
stages:
  - {name: warm_start, kind: sft, expert_share: 0.2, steps: 2500, tasks_per_step: 16, lr: 2e-3, beta2: 0.95, warmup: 20, lr_decay: 0.9}
  - name: rl
    kind: rl
    # It leaves out the levels that one or two moves solve.
    env_defaults: {sokoban: {min_solution: 3}}
    steps: 250
    tasks_per_step: 64
    group_size: 2
    minibatch: 32
    lr: 4e-4
    output_lr: 3e-3
    critic_lr: 3e-3
    warmup: 5
    lr_decay: 0.95
    algorithm: {name: bi_level_ppo, gamma_turn: 0.9, lam_turn: 0.8, value_weight: 3}
evaluation: {greedy: true, every: 250, validation_episodes: 200}
