"""Measurements of speed and accuracy, with their baselines. Not part of the package."""
