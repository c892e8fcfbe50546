# SmolVLM-256M with LoRA on FrozenLake, in two hours on a CPU with bfloat16. It downloads 0.5 GB.
seed: 0
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  dtype: fastest
  # Training has to teach it to read the board, at 128 px, which costs about a twentieth of the model's own 512 px.
  # The tower's features hold the board at that size, so only its projector gets an adapter.
  freeze_vision: false
  lora: {rank: 16, alpha: 32, target_modules: ["text_model.*", modality_projection.proj]}
  processor:
    do_image_splitting: false
    size: {longest_edge: 128}
    max_image_size: {longest_edge: 128}
    image_seq_len: 4
envs: [frozenlake]
agent:
  strategy: world_modeling
  representation: structured
  context: turn
  max_tokens: 180
  temperature: 0.7
rewards:
  task: 0.1
  format: 0.2
  state: 0.1
  prediction: 0.1
  shaping: mean
stages:
  # Mostly the stated state alone, which is quicker. With no whole replies here, the model forgets how to copy its plan.
  - name: sight
    kind: sft
    envs: [{name: frozenlake, max_turns: 1}]
    expert_share: 0.1
    state_only_share: 0.85
    steps: 400
    tasks_per_step: 8
    optimizer: whitened_muon
    lr: 6e-3
    warmup: 10
    lr_decay: 0.3
    test: false
  # True statements around moves that are random in nine turns of ten. With no expert at all, RL can be slow to start.
  # It keeps AdamW: whitened Muon here makes the move so independent of the plan that RL is slow to start.
  - name: warm_start
    kind: sft
    envs: [{name: frozenlake, max_turns: 1}]
    expert_share: 0.1
    steps: 80
    tasks_per_step: 8
    lr: 1e-3
    beta2: 0.95
    warmup: 5
    lr_decay: 0.8
  # On boards that one move solves, the reward says most about that move. The KL keeps all four moves in use.
  - name: first_moves
    kind: rl
    envs: [{name: frozenlake, options: {max_solution: 1}, max_turns: 1}]
    steps: 28
    tasks_per_step: 8
    group_size: 3
    optimizer: whitened_muon
    lr: 6e-3
    warmup: 3
    lr_decay: 0.3
    algorithm: {name: dr_grpo, kl_coef: 0.08, kl_estimator: top_k, kl_confident: 0.4}
    test: false
  # Hindsight relabelling restores the statements that the last stage made less accurate.
  - name: rl
    kind: rl
    envs: [{name: frozenlake, options: {min_solution: 2, max_solution: 3}, max_turns: 1}]
    steps: 32
    tasks_per_step: 8
    group_size: 3
    optimizer: whitened_muon
    lr: 4e-3
    warmup: 2
    lr_decay: 0.9
    algorithm: {name: dr_grpo, hindsight: 0.3}
evaluation:
  episodes: 200
  untrained: false
  every: 0
memory:
  micro_batch_tokens: 2048
  sample_tokens: 32768
  cache_tokens: 4096
  concurrency: 64
logging:
  checkpoint_every: 25
