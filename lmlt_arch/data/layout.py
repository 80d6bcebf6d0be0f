"""Where the parts of a prepared set lie in its folder."""

TRUTH, INPUTS = "HR", "LR_bicubic"
SCALES = range(2, 9)


def place(scale: int, as_lmdb: bool) -> str:
    """Scale 1 is the truth."""
    if as_lmdb:
        return f"{TRUTH}.lmdb" if scale == 1 else f"{INPUTS}_X{scale}.lmdb"
    return TRUTH if scale == 1 else f"{INPUTS}/X{scale}"
