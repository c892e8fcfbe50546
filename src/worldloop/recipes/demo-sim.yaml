# A nano agent learns text FrozenLake inside a nano world model, and is tested in the real game. No download.
seed: 0
world_model:
  model: nano
  record:
    env: {name: frozenlake, options: {view: text}}
    model: random
    episodes: 6000
    held_out: 1000
  envs:
    - name: next_observation
      options: {history: 0, outcomes: true, turns: all, reasoning: false, without: [short]}
  agent: {strategy: next_observation, max_tokens: 48, temperature: 0.0}
  stages:
    - {kind: sft, steps: 1000, tasks_per_step: 32, lr: 3e-3, beta2: 0.95, warmup: 20, lr_decay: 0.95}
  evaluation: {episodes: 1000, untrained: false, greedy: false, every: 250, validation_episodes: 256}
  logging: {checkpoint_every: 250}
model: nano
envs:
  - name: simulator
    actions_per_turn: 1
    max_turns: 6
    options:
      env: frozenlake
      env_options: {view: text}
      listed_actions_only: true
      temperature: 0.0
      max_tokens: 48
agent:
  strategy: no_think
  context: turn
  max_tokens: 10
  temperature: 1.0
rewards:
  task: 0.1
  format: 0.05
stages:
  # Random moves: it teaches the format, and nothing about winning.
  - name: warm_start
    kind: sft
    expert_share: 0.0
    steps: 10
    tasks_per_step: 64
    minibatch: 16
    lr: 2e-3
    beta2: 0.95
    warmup: 3
  - kind: rl
    steps: 150
    tasks_per_step: 128
    minibatch: 32
    ppo_epochs: 2
    lr: 6e-4
    critic_lr: 6e-4
    warmup: 5
    lr_decay: 0.5
    # The KL holds the format in place. PPO's own gradient vanishes for a tag that an update has made unlikely.
    algorithm: {name: bi_level_ppo, gamma_turn: 0.9, kl_coef: 0.02, kl_in: loss}
evaluation:
  envs: [{name: frozenlake, options: {view: text}, actions_per_turn: 1, max_turns: 6}]
  episodes: 500
  untrained: false
  every: 25
  validation_episodes: 128
