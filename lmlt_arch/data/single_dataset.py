"""Low-resolution images without ground truth."""

from typing import Any

from basicsr.data.single_image_dataset import SingleImageDataset

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.option_file import Options
from lmlt_arch.data.base_dataset import BaseDataset
from lmlt_arch.data.samples import in_channels


class SingleDataset(BaseDataset, SingleImageDataset):
    """Replaces `SingleImageDataset`, which reads every file as 8-bit colour."""

    def __init__(self, opt: Options, channels: int) -> None:
        super().__init__(opt, channels, root="dataroot_lq")
        sizes = {key: self.gt_store.header(key) for key in self._listed_keys()}
        if not sizes:
            raise UserError(f"There are no images in {self.gt_store.root}.")
        self._survey(sizes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        key = self.paths[index]
        path = self.gt_store.locate(key)
        pixels = in_channels(self._stretched(self.gt_store.opaque(key)), self.channels, path)
        return self._sample({"lq": pixels}, {"lq_path": path})
