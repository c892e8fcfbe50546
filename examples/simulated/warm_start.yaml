# A nano model learns the form of the stockroom's calls, from chats that often call the wrong tool.
seed: 0
model:
  name: nano
  nano: {width: 128, layers: 2, copying: true}
envs: [{name: chats, options: {data: chats.jsonl}}]
agent: {max_tokens: 32, temperature: 1.0}
stages:
  - {kind: sft, steps: 700, tasks_per_step: 16, lr: 2e-3, beta2: 0.98, warmup: 20, lr_decay: 0.9}
evaluation: {episodes: 64, every: 0}
logging: {checkpoint_every: 200}
