# A nano agent for a small game behind an adapter. Name the game with envs.0.name=...; docs/adapters.md has commands.
model: nano
envs:
  - name: gym:MiniGrid-Empty-5x5-v0
    max_turns: 16
agent:
  strategy: no_think
  context: turn
  max_tokens: 12
  temperature: 1.0
rewards:
  format: 0.05
stages:
  # Random actions: it teaches the format, and nothing about winning.
  - {name: warm_start, kind: sft, expert_share: 0.0, steps: 10, tasks_per_step: 32, minibatch: 8, lr: 2e-3, beta2: 0.95, warmup: 3}
  - kind: rl
    steps: 20
    tasks_per_step: 32
    minibatch: 8
    lr: 6e-4
    critic_lr: 6e-4
    algorithm: {name: bi_level_ppo, gamma_turn: 0.9, kl_coef: 0.02, kl_in: loss}
evaluation:
  episodes: 50
  untrained: false
  every: 0
