# VAGEN-Full's published settings for manipulation, on all four tasks. Needs a very large GPU.
extends: vagen-full
envs:
  - name: manipulation
    options: {size: 504}
agent:
  representation: structured
