"""Puts a checkpoint into the package, as one of our own weights: see docs/weights.md."""

import argparse
from pathlib import Path

from lmlt_arch.common.files import write_atomically
from lmlt_arch.weights.checkpoints import ADAPTED, encode_checkpoint, read_checkpoint
from lmlt_arch.weights.finding import weights_file
from lmlt_arch.weights.names import BODIES, OWN, shipped_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=OWN)
    parser.add_argument("checkpoint", type=Path)
    args = parser.parse_args()
    checkpoint = read_checkpoint(args.checkpoint)
    target = shipped_file(args.name)
    state = checkpoint.state
    training = {}
    if args.name in BODIES:
        theirs = read_checkpoint(weights_file(BODIES[args.name])).state
        state = {key: tensor for key, tensor in state.items() if not tensor.equal(theirs[key])}
        training = {ADAPTED: checkpoint.training[ADAPTED]}
    write_atomically(target, encode_checkpoint(state, target, training))
    print(f"Wrote {len(state)} tensors to {target}.")


if __name__ == "__main__":
    main()
