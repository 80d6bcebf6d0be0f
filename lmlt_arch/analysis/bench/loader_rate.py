"""How fast a run's loader delivers, with no network to wait for."""

import time

from lmlt_arch.plugin.preflight.plan import Plan
from lmlt_arch.plugin.run.replacements import Run

SECONDS = 10


def patches_per_second(plan: Plan) -> float:
    run, dataset = Run(plan, plan.home), plan.datasets["train"]
    sampler = run.EnlargedSampler(dataset, world_size=1, rank=0, ratio=1)
    batches = iter(run.build_dataloader(dataset, plan.opt["datasets"]["train"], sampler=sampler))
    next(batches)  # starting the workers is not part of the rate
    start, patches = time.perf_counter(), 0
    for _ in batches:
        patches += plan.opt["datasets"]["train"]["batch_size_per_gpu"]
        if time.perf_counter() - start > SECONDS:
            break
    return patches / (time.perf_counter() - start)
