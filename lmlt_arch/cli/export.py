"""Write a checkpoint as ONNX, for any image size, or as safetensors."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.cli.arguments import add_force, add_network, require_network, size
from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import check_outputs, write_atomically


def configure(parser: ArgumentParser) -> None:
    add_network(parser)
    parser.add_argument(
        "-o", "--out", type=Path, required=True, help="NAME.onnx or NAME.safetensors"
    )
    parser.add_argument(
        "--size", type=size, metavar="WxH", help="for ONNX: fix the input's size (default: any)"
    )
    add_force(parser)


def run(args: Namespace) -> None:
    require_network(args)
    suffix = args.out.suffix.lower()
    if suffix not in (".onnx", ".safetensors"):
        raise UserError(f"{args.out}: the name must end in .onnx or .safetensors.")
    check_outputs([args.out], args.force, [Path(args.weights)] if args.weights else [])

    from lmlt_arch.weights.checkpoints import encode_checkpoint
    from lmlt_arch.weights.export import export_onnx
    from lmlt_arch.weights.loading import load_network

    loaded = load_network(args.weights, args.opt, args.force_yml)
    if suffix == ".safetensors":
        state = loaded.network.state_dict()
        content = encode_checkpoint(state, args.out, loaded.training, loaded.network_g)
    else:
        print("Exporting, which takes about a minute.", flush=True)
        content, agreement = export_onnx(loaded.network, args.size)
        print(f"ONNX Runtime agrees within {agreement}.")
    write_atomically(args.out, content, args.force)
    print(f"Wrote {args.out}.")
