"""The run folder's one owner: its cards, result, history, checkpoints and model."""
