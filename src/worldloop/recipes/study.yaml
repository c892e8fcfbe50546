# The base of the sweeps in docs/results.md: a short form of the demo, with no expert and no reward for statements.
extends: demo
agent:
  max_tokens: 96  # room for every representation
rewards: {state: 0, prediction: 0, repetition: 0}
stages:
  - {name: warm_start, kind: sft, expert_share: 0.0, steps: 500, tasks_per_step: 16, lr: 2e-3, beta2: 0.95, warmup: 20, lr_decay: 0.9}
  - name: rl
    kind: rl
    steps: 50
    tasks_per_step: 32
    group_size: 4
    minibatch: 32
    lr: 2.5e-4
    output_lr: 3e-3
    critic_lr: 3e-3
    warmup: 5
    lr_decay: 0.5
    algorithm: {name: bi_level_ppo, gamma_turn: 0.9, kl_coef: 0.02, kl_in: loss}
evaluation: {greedy: false, every: 275, validation_episodes: 500}
