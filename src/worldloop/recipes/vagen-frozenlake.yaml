# VAGEN-Full's published settings for FrozenLake. Needs a very large GPU.
extends: vagen-full
envs:
  - name: frozenlake
    options: {tile: 126}
