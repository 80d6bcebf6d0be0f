"""Write a checkpoint as ONNX, for any image size, or as safetensors."""

import io
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stderr, redirect_stdout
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

    from lmlt_arch.families import family_of
    from lmlt_arch.weights.checkpoints import encode_checkpoint
    from lmlt_arch.weights.export import export_onnx
    from lmlt_arch.weights.loading import load_network

    loaded = load_network(args.weights, args.opt, args.force_yml)
    if suffix == ".safetensors":
        state = loaded.network.state_dict()
        content = encode_checkpoint(state, args.out, loaded.training, loaded.network_g)
    else:
        print("Exporting, which takes about a minute.", flush=True)
        if family_of(loaded.network):
            content, agreement = export_onnx(loaded.network, args.size)
        else:
            content, agreement = _in_another_process(args)
        print(f"ONNX Runtime agrees within {agreement}.")
    write_atomically(args.out, content, args.force)
    print(f"Wrote {args.out}.")


def _in_another_process(args: Namespace) -> tuple[bytes, str]:
    """Tracing other people's code can crash the interpreter, which would leave no message."""
    from concurrent.futures.process import BrokenProcessPool

    from lmlt_arch.analysis.bench.memory import in_fresh_process

    try:
        return in_fresh_process(_export, args.weights, args.opt, args.force_yml, args.size)
    except BrokenProcessPool:
        raise UserError(
            "The export crashed, or ran out of memory, so nothing was written. Torch's exporter "
            "crashes on a forward that assigns to a weight's `.data`. If that merges branches, "
            "move it into a method switch_to_deploy(), which is called before the export."
        ) from None


def _export(
    weights: str | None, option_file: Path | None, forced: list[str], size: tuple[int, int] | None
) -> tuple[bytes, str]:
    from lmlt_arch.weights.export import export_onnx
    from lmlt_arch.weights.loading import load_network

    with redirect_stdout(None), redirect_stderr(io.StringIO()):  # the first load has said it all
        network = load_network(weights, option_file, forced).network
    return export_onnx(network, size)
