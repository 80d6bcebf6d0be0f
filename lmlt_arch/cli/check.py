"""Check an option file, its data and its weights, and make a dry run that writes nothing."""

from argparse import ArgumentParser, Namespace

from lmlt_arch.cli.arguments import add_option_file, add_run_flags, request


def configure(parser: ArgumentParser) -> None:
    add_option_file(parser)
    add_run_flags(parser)


def run(args: Namespace) -> None:
    from lmlt_arch.plugin.patches import real_esrgan_on_cpu
    from lmlt_arch.training.dry_run import dry_run
    from lmlt_arch.training.plan import planned

    with planned(request(args, args.opt, is_train=None)) as plan, real_esrgan_on_cpu(plan):
        for key, dataset in plan.datasets.items():
            images = getattr(dataset, "images", len(dataset))
            print(f"{key}: {plan.options.datasets[key].name}, {images:,} images")
        dry_run(plan)
        for choice in plan.choices:
            print(choice)
        if plan.resume:
            print(f"Resumes from {plan.resume.path}.")
        if plan.folder.exists() and not plan.resumes_in_place:
            print(f"{plan.folder} exists, and a new run moves it aside.")
        for note in plan.notes:
            print(f"Warning: {note}")
        caveat = " Mind the warnings above." if plan.notes else ""
        print(f"{args.opt} is ready to {'train' if plan.is_train else 'test'}.{caveat}")
