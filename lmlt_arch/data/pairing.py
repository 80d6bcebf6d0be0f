"""Which input belongs to which truth."""

import os

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.files import first_few
from lmlt_arch.data.stores import Database, Storage


def pair_up(gt_store: Storage, keys: list[str], inputs: Storage, template: str) -> list[str]:
    """The key of the input for each of these truths. Between two LMDBs the keys are equal."""
    if not keys:
        raise UserError(f"There are no images in {gt_store.root}.")
    by_key = isinstance(gt_store, Database) and isinstance(inputs, Database)
    wanted = {key: ("{}" if by_key else template).replace("{}", gt_store.stem(key)) for key in keys}
    names = inputs.keys()
    by_stem, present = {inputs.stem(name): name for name in names}, set(names)
    if lonely := [key for key in keys if wanted[key] not in by_stem]:
        hint = "" if by_key else f" filename_tmpl '{template}' asks for {wanted[lonely[0]]}.*"
        hint += f"; the folder starts with {names[0]}." if names and not by_key else ""
        raise UserError(f"{inputs.root} has no input for {first_few(lonely)}.{hint}")
    same_kind = {key: wanted[key] + os.path.splitext(key)[1] for key in keys}
    return [
        same_kind[key] if same_kind[key] in present and not by_key else by_stem[wanted[key]]
        for key in keys
    ]
