# The tiny VLM learns to redraw generated icons as SVG code. Runs on a CPU, and downloads DINOv2 (90 MB) to score them.
seed: 0
model:
  name: nano
  nano: {patches: 8, corpus: 60}
envs: [svg]
agent:
  strategy: no_think
  context: turn
  # It sees only the target, since the expert's own drawing is the same image and would teach it nothing.
  images: 1
  max_tokens: 320
  temperature: 0.7
rewards:
  task: 0.2
  format: 0.05
stages:
  # A warm start reads no reward, so it takes the quickest scorer.
  - name: warm_start
    kind: sft
    envs: [{name: svg, options: {scorers: {pixels: 5}}, max_turns: 1}]
    steps: 1000
    tasks_per_step: 16
    lr: 2e-3
    beta2: 0.95
    warmup: 20
    lr_decay: 0.9
    test: false
  - name: second_turn
    kind: sft
    envs: [{name: svg, options: {scorers: {pixels: 5}}}]
    steps: 60
    tasks_per_step: 8
    lr: 3e-4
    beta2: 0.95
    warmup: 5
    lr_decay: 0.9
  # Its few refused drawings matter most, so it needs many episodes, and advantages that keep their scale.
  - name: rl
    kind: rl
    envs: [{name: svg, options: {scorers: {pixels: 5}}}]
    steps: 40
    tasks_per_step: 16
    group_size: 4
    lr: 1e-4
    warmup: 2
    lr_decay: 0.9
    algorithm: dr_grpo
evaluation:
  episodes: 100
  untrained: false
  every: 0
