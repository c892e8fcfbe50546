# A tiny model is trained to count the beeps in a sound, with no download. The settings are untuned.
extends: motion-nano
envs: [beeps]
