# SmolLM2-135M learns by RL which of an agent's three tools answers a question. Run write_tasks.py first.
seed: 0
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: fastest
  lora: {rank: 16}
envs:
  - name: program
    options:
      function: agent.py:answer
      tasks: tasks.jsonl
      score: shop.py:check
agent: {max_tokens: 32, temperature: 1.0}
stages:
  - name: warm_start
    kind: sft
    envs: [{name: chats, options: {data: chats.jsonl}}]
    steps: 12
    tasks_per_step: 6
    lr: 1e-3
    lr_schedule: cosine
  - kind: rl
    algorithm: {name: grpo, entropy: 0.1, filter: spread}  # With no entropy bonus it soon calls one tool always.
    steps: 20
    tasks_per_step: 9
    group_size: 8
    lr: 4e-4
    warmup: 2
evaluation: {episodes: 120, untrained: false, every: 0, controls: false}
