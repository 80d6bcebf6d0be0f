"""The `tensorboard` command, able to start beside the tb-nightly that BasicSR requires.

Both packages announce the same plugin, and TensorBoard refuses to load one twice.
"""

from tensorboard import default
from tensorboard.main import run_main


def main() -> None:
    plugins = list(dict.fromkeys(default.get_plugins()))
    default.get_plugins = lambda: plugins
    run_main()
