# A nano world model learns which lines of the desktop's accessibility table an action changes. No download.
seed: 0
model:
  name: nano
  nano: {width: 128, layers: 3, copying: true}
record:
  env: {name: desktop, options: {view: tree}}
  model: expert
  episodes: 860
  held_out: 30
  concurrency: 4
envs:
  - name: next_observation
    options: {changes: true, history: 0, turns: all, reasoning: false, without: [short, unchanged, retry_loops]}
agent: {strategy: next_observation, max_tokens: 700, temperature: 0.0}
stages:
  - {kind: sft, steps: 1200, tasks_per_step: 8, lr: 2e-3, beta2: 0.98, warmup: 30, lr_decay: 0.98}
  - {name: restart, kind: sft, steps: 900, tasks_per_step: 8, lr: 1.2e-3, beta2: 0.98, warmup: 20, lr_decay: 0.98}
evaluation: {episodes: 30, untrained: false, greedy: false, controls: false, every: 0}
logging: {checkpoint_every: 250}
