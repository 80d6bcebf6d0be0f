"""Count and time a network, module by module."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.analysis.figures import check_target, save
from lmlt_arch.cli.arguments import add_force, positive, size
from lmlt_arch.cli.models import add_models, models


def configure(parser: ArgumentParser) -> None:
    add_models(parser)
    parser.add_argument(
        "--size", type=size, metavar="WxH", help="of the input (default: for a 1280x720 output)"
    )
    parser.add_argument("--rounds", type=positive, default=3, help="timed passes (default: 3)")
    parser.add_argument(
        "--esab", action="store_true", help="instead, set ESAB against full self-attention"
    )
    parser.add_argument("-o", "--out", type=Path, help="also draw a figure here")
    add_force(parser)


def run(args: Namespace) -> None:
    import torch
    from tabulate import tabulate

    from lmlt_arch.analysis import profile_figures
    from lmlt_arch.analysis.profile import profile, table
    from lmlt_arch.engine.devices import pick_device
    from lmlt_arch.weights.cost import paper_input
    from lmlt_arch.weights.fusing import fused

    if args.out:
        check_target(args.out, args.force)
    device = pick_device(args.device)
    if args.esab:
        costs = profile_figures.attention_costs(device, args.rounds)
        rows = [(name, n, s * 1e3, b / 1e6) for name, points in costs.items() for n, s, b in points]
        print(tabulate(rows, ["", "Pixels", "ms", "Peak MB"], floatfmt=".2f"))
    else:
        profiles = []
        for model in models(args, trained=False):
            h, w = args.size or paper_input(model.scale)
            images = torch.rand(1, model.channels, h, w, device=device)
            result = profile(fused(model.network), images, args.rounds)
            print(f"{model.label} from {w}x{h}, on {device}\n{table(result)}\n", flush=True)
            profiles.append((model.label, result))
    if args.out:
        draw = (
            profile_figures.draw_attention_costs(costs)
            if args.esab
            else profile_figures.draw_memory(profiles)
        )
        save(draw, args.out, args.force)
        print(f"Wrote {args.out}.")
