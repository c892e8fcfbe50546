# VAGEN-Full on one machine with 8 GPUs of 80 GB, each of which learns and samples. Needs Ray, or else torchrun.
extends: vagen-full
rewards:
  shaping: penalty  # the published bonus pays for stalling
model:
  device: cuda
cluster:
  learners: 8
