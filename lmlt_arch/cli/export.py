"""Write a checkpoint for ONNX or ncnn, at any image size, or as safetensors."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

from lmlt_arch.cli.arguments import add_blend, add_force, add_network, require_network, share, size
from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import atomic, check_outputs


def configure(parser: ArgumentParser) -> None:
    add_network(parser)
    parser.add_argument(
        "--detail",
        type=share,
        metavar="D",
        help="blend our photo weights, from 0 (faithful) to 1 (sharp). --weights names either end",
    )
    add_blend(parser)
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        required=True,
        help="NAME.onnx, NAME.param for ncnn (with NAME.bin), or NAME.safetensors",
    )
    parser.add_argument(
        "--size", type=size, metavar="WxH", help="for ONNX: fix the input's size (default: any)"
    )
    parser.add_argument(
        "--precision",
        choices=("float32", "float16"),
        default="float32",
        help="for ONNX and ncnn (default: float32)",
    )
    add_force(parser)


def run(args: Namespace) -> None:
    require_network(args)
    suffix = args.out.suffix.lower()
    if suffix not in (".onnx", ".param", ".safetensors"):
        raise UserError(f"{args.out}: the name must end in .onnx, .param or .safetensors.")
    if suffix == ".safetensors" and args.precision != "float32":
        raise UserError("--precision is for ONNX and ncnn. safetensors keeps the exact weights.")
    if suffix == ".param" and args.size:
        raise UserError("--size is for ONNX. ncnn would take other sizes too, and get them wrong.")
    paths = {suffix: args.out}
    if suffix == ".param":
        paths[".bin"] = args.out.with_suffix(".bin")
    check_outputs(paths.values(), args.force, [Path(args.weights)] if args.weights else [])

    files = _encode(args, suffix)
    with ExitStack() as drafts:  # neither of ncnn's files is replaced until both are written
        for ending, path in paths.items():
            drafts.enter_context(atomic(path, args.force)).write_bytes(files[ending])
    print(f"Wrote {' and '.join(map(str, paths.values()))}.")


def _encode(args: Namespace, suffix: str) -> dict[str, bytes]:
    from lmlt_arch.exporting.ncnn_export import export_ncnn
    from lmlt_arch.exporting.onnx_export import export_onnx
    from lmlt_arch.weights.blending import load_or_blend
    from lmlt_arch.weights.checkpoints import encode_checkpoint

    loaded = load_or_blend(args.weights, args.detail, args.opt, args.force_yml, args.blend)
    if suffix == ".safetensors":
        state = loaded.network.state_dict()
        return {suffix: encode_checkpoint(state, args.out, loaded.training, loaded.network_g)}
    if suffix == ".onnx":
        files, report = export_onnx(loaded.network, args.size, args.precision)
    else:
        files, report = export_ncnn(loaded.network, args.precision)
    print(f"{report}.")
    return files
