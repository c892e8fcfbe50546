# VAGEN-Full's published settings for navigation, on both instruction sets. Needs a very large GPU.
extends: vagen-full
envs:
  - name: navigation
    options: {size: 504}
agent:
  max_tokens: 256
