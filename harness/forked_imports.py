"""What the fork server loads once for all ranks. It must start no thread and touch no GPU."""

import gc
import os
from importlib import import_module

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
for name in ("ltc_scale.training.stages", "deepspeed", "torch._dynamo"):
    import_module(name)
gc.freeze()  # Or each rank's collector would walk, and so copy, all of it.
