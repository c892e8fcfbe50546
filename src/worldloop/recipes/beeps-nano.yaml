# A tiny model learns to count the beeps in a sound. Minutes on a CPU, with no download.
extends: motion-nano
envs: [beeps]
