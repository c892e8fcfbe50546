# A tiny model is trained to count the beeps in a sound, with no download.
extends: motion-nano
envs: [beeps]
stages:
  - {name: warm_start, kind: sft, steps: 50, tasks_per_step: 16, lr: 1e-3, beta2: 0.95, warmup: 10}
  - name: rl
    kind: rl
    steps: 500
    tasks_per_step: 32
    group_size: 4
    lr: 7e-4
    beta2: 0.95
    warmup: 5
    lr_decay: 0.8
    algorithm: {name: rloo, kl_coef: 0.1, kl_in: loss}
evaluation: {every: 275}
