#!/bin/sh
# Trains an agent program in a simulator of the default MCP server, and tests it on the real server: run.sh [SEED]
# It needs worldloop[datasets,mcp,program] and openai-agents, and writes into the working folder.
set -eu
here=$(dirname "$0")
seed=${1:-0}
runs=runs/simulated-$seed

# Record the real server. Each task has an initial state of its own, so replay answers no call of a held-out task.
worldloop wm record --env mcp --expert-share 0.8 --episodes 3000 --out recording.jsonl
worldloop wm trust recording.jsonl --out "$runs/trust"

# The warm start knows the form of the calls, and often picks the wrong tool.
python "$here/write_chats.py" recording.jsonl chats.jsonl
worldloop train "$here/warm_start.yaml" seed="$seed" --out "$runs/warm"

# RL in the simulator, and then the control, with the same settings on the real server. Both are tested on the real one.
worldloop train "$here/recipe.yaml" seed="$seed" model="$runs/warm" --out "$runs/simulator"
worldloop train "$here/recipe.yaml" seed="$seed" model="$runs/warm" --out "$runs/real" \
  envs.program.options.simulator=null envs.program.options.env=mcp 'evaluation.envs=[]'

# A verdict for CI, on tasks that the simulator can replay. It exits with 3 for the warm start, and with 0 after RL.
verdict() {
  worldloop eval --env program --model "$1" -o function="$here/agent.py:answer" -o env=null \
    -o "simulator={model: replay, data: recording.jsonl, rule: '$here/rule.py:is_solved'}" \
    --split train --episodes 50 --agent temperature=0 --no-controls --min-score 0.6
}
verdict "$runs/warm" || echo "The warm start's verdict has the exit code $?."
verdict "$runs/simulator"
