"""Telling the user when the device waits for data."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from basicsr.utils import get_root_logger

from lmlt_arch.data.degraded_dataset import DegradedDataset
from lmlt_arch.data.paired_dataset import PairedDataset
from lmlt_arch.training.plan import Plan

SHARE = 0.2  # of the time, from which it is worth a warning
FIRST_SECONDS, LATER_SECONDS = 1.0, 600.0  # of waiting, before it is judged


class Waiting:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.since, self.waited, self.patience = time.perf_counter(), 0.0, FIRST_SECONDS

    @contextmanager
    def timed(self) -> Iterator[None]:
        # The host may well wait while a GPU still has steps to do. Asking does not synchronise.
        queued = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        start = time.perf_counter()
        yield
        if queued is None or queued.query():
            self.waited += time.perf_counter() - start

    def report(self) -> None:
        if self.waited < self.patience:
            return
        elapsed = time.perf_counter() - self.since
        if self.waited > SHARE * elapsed:
            get_root_logger().warning(
                f"The run was waiting for data for {self.waited / elapsed:.0%} of the last "
                f"{elapsed:,.0f} s. {remedy(self.plan)}"
            )
            self.patience = LATER_SECONDS
        self.since, self.waited = time.perf_counter(), 0.0


def remedy(plan: Plan) -> str:
    section, dataset = plan.opt["datasets"]["train"], plan.datasets["train"]
    workers, cores = section["num_worker_per_gpu"], os.cpu_count() or 1
    more = f"raise datasets.train.num_worker_per_gpu from {workers}"
    more = more if workers < cores else "give the job more cores"
    if isinstance(dataset, DegradedDataset) and not dataset.is_raw:
        return f"To save decoding, run `basicsr prepare PHOTOS --out DIR --lmdb`, or {more}."
    if not isinstance(dataset, PairedDataset):
        return f"To load faster, {more}."
    if dataset.is_raw:
        return f"Put the LMDBs on a local SSD, leave memory free to cache them, or {more}."
    return (
        f"Each patch decodes two images. Either {more}, or, better, make the fast form: "
        "`basicsr prepare PHOTOS --out DIR --lmdb`, or from these pairs, "
        f"`basicsr prepare {section['dataroot_gt']} --inputs {section['dataroot_lq']} --out DIR`."
    )
