"""Images that are queued on a GPU. Without one, the CPU stands in, and its copies arrive late."""

import random
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import fast, gap, photo, save_image, scrambled, upscaler
from PIL import Image

from lmlt_arch import LMLT, ESCANet
from lmlt_arch.engine import transfers
from lmlt_arch.engine.canvas import NotFinite
from lmlt_arch.upscaling import files, in_flight
from lmlt_arch.upscaling.images import upscale_image
from lmlt_arch.upscaling.in_flight import Upscaling, start_upscaling, when_due
from lmlt_arch.upscaling.options import UpscaleOptions


@pytest.fixture
def queueing(device, monkeypatch):
    if device.type != "cpu":
        return
    copies = []
    download = transfers.QueuedCanvas._download

    class Event(Mock):
        def record(self, _):
            self.copies = copies.copy()
            copies.clear()

        def query(self):
            return False

        def synchronize(self):
            for arguments in self.copies:
                download(*arguments)

    monkeypatch.setenv("LMLT_ARCH_KERNEL", "off")  # it would write into the canvas by itself
    monkeypatch.setattr(transfers, "overlaps_copies", lambda _: True)
    monkeypatch.setattr(transfers, "_pinned", lambda size: torch.full([size], 255).byte())
    monkeypatch.setattr(transfers, "_copy_stream", Mock())
    monkeypatch.setattr(transfers.QueuedCanvas, "_download", lambda *call: copies.append(call))
    monkeypatch.setattr(torch.Tensor, "record_stream", Mock())
    for name, part in {"Event": Event, "current_stream": Mock(), "stream": nullcontext}.items():
        monkeypatch.setattr(torch.cuda, name, part)


def test_queued_images_equal_those_that_are_waited_for(device, queueing, monkeypatch):
    monkeypatch.setattr("lmlt_arch.engine.canvas._BAND_PIXELS", 2000)
    chance = random.Random(0)
    for kind in (LMLT, ESCANet):
        model = fast(scrambled(kind(8, 1, scale=2)).to(device))
        cases = []
        for case in range(12):
            dtype = (np.uint8, np.uint16)[case % 2]
            shape = (chance.randint(1, 70), chance.randint(1, 70), (1, 3, 3, 4)[case // 3])
            pixels = np.random.default_rng(case).integers(1, np.iinfo(dtype).max, shape, dtype)
            pixels = pixels[..., [0, 0, 0]] if case // 3 == 2 else pixels
            options = UpscaleOptions(ensemble=case == 3)
            cases.append((pixels, options, start_upscaling(model, pixels, options, measured=False)))
        for pixels, options, upscaling in cases:
            expected = upscale_image(model, pixels, options.ensemble)
            result = upscaling.result()
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            assert gap(result / 1, expected / 1) <= (device.type != "cpu") * pixels.itemsize


def test_an_upload_has_the_values_of_any_layout(device, queueing):
    for planes in (photo(9, 7).transpose(2, 0, 1), np.float32(photo(9, 7))[::-1]):
        assert np.array_equal(transfers.uploaded(planes, device).cpu(), planes)


def test_starting_an_image_reads_nothing_back(device, queueing, monkeypatch):
    model = fast(upscaler().to(device))
    for _ in range(4):  # the first calls check their back ends, and capture a graph
        expected = start_upscaling(model, photo(20, 30), UpscaleOptions(), False).result()
    with monkeypatch.context() as patch:
        for name in ("__bool__", "item", "cpu", "tolist"):
            patch.setattr(torch.Tensor, name, lambda _: pytest.fail("It waited for the GPU."))
        upscaling = start_upscaling(model, photo(20, 30), UpscaleOptions(), False)
    assert np.array_equal(upscaling.result(), expected)


@pytest.mark.parametrize("faulty_calls", [1, 2])
def test_a_queued_result_that_is_not_finite_is_computed_again(faulty_calls, device, queueing):
    model = fast(upscaler().to(device))
    expected = upscale_image(model, photo(9, 9))
    factors = [torch.nan] * faulty_calls + [1]
    model.to_img.register_forward_hook(lambda *call: call[2] * factors.pop(0))
    upscaling = start_upscaling(model, photo(9, 9), UpscaleOptions(), False)
    if faulty_calls == 1:
        assert gap(upscaling.result() / 1, expected / 1) <= 1
    else:
        with pytest.raises(NotFinite):
            upscaling.result()


@pytest.mark.parametrize(("is_ready", "started"), [(True, [1, 2, 3, 4]), (False, [3, 4, 4, 4])])
def test_the_next_images_are_started_while_one_is_awaited(is_ready, started):
    begun = []

    def start(index):
        begun.append(index)
        return index, Upscaling(Mock(), lambda: is_ready)

    seen = [(index, len(begun)) for index, _ in when_due(map(start, range(4)))]
    assert seen == list(enumerate(started))


@pytest.mark.parametrize("free_bytes", [1, 1e12])
def test_each_photo_of_a_folder_gets_its_own_result(
    free_bytes, device, queueing, upscale, monkeypatch
):
    monkeypatch.setattr(files, "usable_cores", lambda: 4)
    monkeypatch.setattr(files, "free_host_bytes", lambda: free_bytes)
    queued = Mock(wraps=in_flight._queued)
    monkeypatch.setattr(in_flight, "_queued", queued)
    levels = range(80, 200, 10)
    for level in levels:
        save_image(np.full((level // 10, 9, 3), (level, 90, 200), np.uint8), f"in/{level}.png")
    assert "Wrote 12 of 12" in upscale("in", "-o", "out", "--outscale", 3, "--device", device)
    for level in levels:
        with Image.open(f"out/{level}.png") as image:
            assert image.size == (27, level // 10 * 3)
            assert gap(np.array(image.getpixel((13, 12))), np.array([level, 90, 200])) <= 2
    assert queued.call_count == 12
