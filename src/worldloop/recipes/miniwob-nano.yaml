# A tiny VLM is trained on three MiniWoB++ tasks from screenshots, with one click each. About an hour on a CPU.
seed: 0
model:
  name: nano
  nano: {width: 64, layers: 2, patches: 10, corpus: 40}
envs:
  - name: miniwob
    max_turns: 1
    options: {tasks: [click-dialog, click-dialog-2, focus-text-2]}
# One patch is one cell of this grid, so a point is two digits.
agent: {strategy: raw, coordinates: [10, 10], max_tokens: 12, temperature: 1.0}
stages:
  # Two other pages, with one element each, teach it to see. It did not learn that from clicks on any of several.
  - name: pointing
    kind: sft
    envs: [{name: miniwob, options: {tasks: [click-test, focus-text]}}]
    steps: 250
    tasks_per_step: 16
    lr: 2e-3
    beta2: 0.95
    warmup: 10
    lr_decay: 0.3
  # Nine clicks in ten are on a random element, which leaves the choice for RL to learn.
  - {name: warm_start, kind: sft, expert_share: 0.1, steps: 400, tasks_per_step: 16, lr: 1.5e-3, beta2: 0.95, warmup: 10, lr_decay: 0.8}
  - name: rl
    kind: rl
    steps: 200
    tasks_per_step: 16
    group_size: 4
    lr: 7e-4
    beta2: 0.95
    warmup: 10
    lr_decay: 0.8
    # Without the KL, it settles on one button before it has learned to read the request.
    algorithm: {name: rloo, loss_aggregation: token, kl_coef: 0.12}
evaluation: {episodes: 180, untrained: false, every: 425, validation_episodes: 60}
