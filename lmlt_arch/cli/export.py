"""Write a checkpoint as ONNX, for any image size, or as safetensors."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lmlt_arch.common.errors import UserError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--weights", required=True, help="a checkpoint, or a name like LMLT_Tiny_x4"
    )
    parser.add_argument(
        "-o", "--out", type=Path, required=True, help="NAME.onnx or NAME.safetensors"
    )


def run(args: Namespace) -> None:
    suffix = args.out.suffix.lower()
    if suffix not in (".onnx", ".safetensors"):
        raise UserError(f"{args.out}: the name must end in .onnx or .safetensors.")

    from lmlt_arch.data.download import weights_file
    from lmlt_arch.weights.export import CHECKED_SHAPES, export_onnx, export_safetensors
    from lmlt_arch.weights.loading import load_network

    network = load_network(weights_file(args.weights))
    if suffix == ".safetensors":
        export_safetensors(network, args.out)
    else:
        print("Exporting, which takes about a minute.", flush=True)
        gap = export_onnx(network, args.out)
        print(f"ONNX Runtime agrees within {gap:.1e} at {len(CHECKED_SHAPES)} other sizes.")
    print(f"Wrote {args.out}.")
