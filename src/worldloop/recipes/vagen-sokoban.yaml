# VAGEN-Full's published settings for Sokoban. Needs a very large GPU.
extends: vagen-full
