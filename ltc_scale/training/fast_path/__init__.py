"""Compilation and CUDA graphs, and the rehearsal that decides whether a run relies on them."""
