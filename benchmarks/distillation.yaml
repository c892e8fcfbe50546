# The teacher of benchmarks/distillation.py: the study's best algorithm, for longer.
extends: study
stages:
  # On random moves alone, a warm start this long leaves RL slow to begin.
  - {name: warm_start, kind: sft, expert_share: 0.1, steps: 1500, tasks_per_step: 16, lr: 2e-3, beta2: 0.95, warmup: 20, lr_decay: 0.9}
  - name: rl
    kind: rl
    steps: 500
    tasks_per_step: 32
    group_size: 4
    minibatch: 32
    lr: 2.5e-4
    output_lr: 3e-3
    warmup: 5
    lr_decay: 0.8
    algorithm: {name: gigpo, gamma_turn: 0.9, kl_coef: 0.01, kl_in: loss}
evaluation: {greedy: true, every: 125, validation_episodes: 200}
