# The tiny VLM learns Sokoban from pixels, with the settings of frozenlake-nano. Runs on a CPU.
extends: frozenlake-nano
model:
  name: nano
  nano: {patches: 6}
envs:
  - name: sokoban
    options: {tile: 24}
