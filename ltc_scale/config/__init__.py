"""Typed, validated settings. Nothing here imports torch, so a mistake is reported at once."""
