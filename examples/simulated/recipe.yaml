# The agent has RL in a simulator that replays the recording, and is tested on the real server.
seed: 0
model: runs/warm-start
envs:
  - name: program
    options:
      function: agent.py:answer
      simulator: {model: replay, data: recording.jsonl, rule: "rule.py:is_solved"}
agent: {max_tokens: 32, temperature: 1.0}
stages:
  - {kind: rl, algorithm: grpo, steps: 50, tasks_per_step: 8, group_size: 8, minibatch: 32, lr: 2e-4, warmup: 2, lr_decay: 0.5}
evaluation:
  envs: [{name: program, options: {function: "agent.py:answer", env: mcp}}]
  episodes: 300
  every: 0
  controls: false
