"""Training: `command.run` is the way in, and `loop.train` is the loop."""
