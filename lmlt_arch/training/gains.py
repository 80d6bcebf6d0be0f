"""Tells, at the end of a run that began from weights, whether it has improved on them."""

from basicsr.utils import get_root_logger
from tabulate import tabulate

from lmlt_arch.models.base_model import BaseModel
from lmlt_arch.models.validation import START
from lmlt_arch.training.plan import Plan
from lmlt_arch.weights.run_records import best_record


def log_gains(plan: Plan, model: BaseModel) -> None:
    rows = []
    for dataset, scores in getattr(model, "latest_scores", {}).items():
        for metric, end in scores.items():
            known = model.best_metric_results[dataset][metric]
            if START in known:
                change = end - known[START]
                rows.append([dataset, metric, known[START], end, change, known["better"]])
    if not rows:
        return
    logger = get_root_logger()
    headers = ("Set", "Metric", "Start", "End", "Change", "Better is")
    table = tabulate(rows, headers, floatfmt=("", "", ".4f", ".4f", "+.4f"), disable_numparse=[0])
    logger.info(f"The result beside the starting weights:\n{table}")
    best = best_record(plan.folder / "models" / "net_g_best.pth")
    if best.get("iter") == 0:
        logger.warning(
            f"No validation beat the start in {best['metric']} on {best['dataset']}, so "
            "net_g_best.pth holds the starting weights."
        )
