"""Run as each of several ranks: sum a large and two small tensors, and save what came of it in the folder given."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from ltc_scale.method.collective import MIN_ROUNDED_ELEMENTS, rounding_large_sums, sum_over_ranks

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
own = [torch.rand(5), torch.rand(MIN_ROUNDED_ELEMENTS).requires_grad_(), torch.tensor(1001.0)]
saved = {"own": own}
for name, rounding in [("exact", False), ("rounded", True)]:
    with rounding_large_sums(rounding):
        sums = sum_over_ranks(*own)
    saved[name] = [*sums, *torch.autograd.grad(sums[1].sum(), own[1])]
torch.save(saved, Path(sys.argv[1], f"{dist.get_rank()}.pt"))
dist.destroy_process_group()
