"""Takes a trained agent out of its run: as a model's folder, or as an object in a program."""
