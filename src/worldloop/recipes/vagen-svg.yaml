# VAGEN-Full's published settings for SVG, with its dataset and DreamSim. Needs a very large GPU.
extends: vagen-full
envs:
  - name: svg
    options:
      dataset: starvector/svg-icons-simple
      size: 504
      scorers: {dreamsim: 5.0, dino: 0.0001}
agent:
  max_tokens: 750
rewards:
  state: 0.0
  prediction: 0.0
  repetition: 0.0
