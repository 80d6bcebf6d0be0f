"""Check an option file, its data and its weights, take a trial step, and start no run."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.cli.arguments import add_run_flags, request


def configure(parser: ArgumentParser) -> None:
    add_run_flags(parser)


def run(args: Namespace) -> None:
    from lmlt_arch.training.dry_run import try_out
    from lmlt_arch.training.plan import planned

    with planned(request(args, training=None), Path.cwd()) as plan:
        for key, dataset in plan.datasets.items():
            images = getattr(dataset, "images", len(dataset))
            print(f"{key}: {plan.opt['datasets'][key]['name']}, {images:,} images")
        try_out(plan)
        if plan.resume:
            print(f"Resumes from {plan.resume.path}.")
        if plan.home.exists() and not plan.continues_at_home:
            print(f"{plan.home} exists, and a new run moves it aside.")
        for note in plan.notes:
            print(f"Warning: {note}")
        job, caveat = "train" if plan.opt["is_train"] else "test", " Mind the warnings above."
        print(f"{args.opt} is ready to {job}.{caveat if plan.notes else ''}")
