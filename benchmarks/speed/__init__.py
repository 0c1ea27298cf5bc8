"""Training speed beside the baselines: python -m benchmarks.speed"""
