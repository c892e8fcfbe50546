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
agent: {max_tokens: 48, temperature: 1.0}
stages:
  - name: warm_start
    kind: sft
    envs: [{name: chats, options: {data: chats.jsonl}}]
    steps: 10
    tasks_per_step: 6
    lr: 1e-3
    lr_schedule: cosine
  - kind: rl
    algorithm: {name: grpo, advantage: "advantage.py:relative", filter: spread}
    steps: 36
    tasks_per_step: 12
    group_size: 12
    # At three times this rate, with no warm-up, the first updates can make the agent call one tool for good.
    lr: 2e-4
    warmup: 4
    lr_decay: 0.5
evaluation: {episodes: 120, untrained: false, every: 0, controls: false}
