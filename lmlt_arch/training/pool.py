"""Rebuilds the Real-ESRGAN models' pool of pairs, which a training state does not hold.

Each iteration shuffles the pool by its own seed, whatever is in it. So feeding the latest batches
again rebuilds the pool exactly, on every rank, once each of its places has been drawn.
"""

import math
from typing import Any

from basicsr.utils import get_root_logger

from lmlt_arch.models import keeps_a_pool
from lmlt_arch.training.loader import training_batches
from lmlt_arch.training.plan import Plan
from lmlt_arch.training.sampler import seed_iteration

SPARE_TURNOVERS = 3  # with these, one resume in twenty has to go back further


def refill_pool(plan: Plan, model: Any) -> None:
    if not (keeps_a_pool(model) and 0 < plan.start_iter < plan.options.train.total_iter):
        return
    turnover = math.ceil(model.queue_size / plan.batch)
    back = turnover * math.ceil(math.log(model.queue_size) + SPARE_TURNOVERS)
    while True:
        first = plan.start_iter - back if plan.start_iter - back > turnover else 0
        get_root_logger().info(f"Rebuilding the pool of pairs from iteration {first + 1:,} on.")
        _feed_again(plan, model, first)
        if not (first and hasattr(model, "queue_lr") and model.queue_lr.isnan().any()):
            return
        back *= 2


def _feed_again(plan: Plan, model: Any, first: int) -> None:
    vars(model).pop("queue_lr", None)
    with training_batches(plan, range(first, plan.start_iter), model.device) as batches:
        for iteration, batch in enumerate(batches, first + 1):
            seed_iteration(plan, iteration)
            model.feed_data(batch)
            if not hasattr(model, "queue_lr"):  # it is given ready pairs, so it has no pool
                return
            if first and iteration == first + 1:  # by then it was full of pairs that are unknown
                model.queue_lr.fill_(math.nan)
                model.queue_ptr = model.queue_size
