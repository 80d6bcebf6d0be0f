"""Converts decoded frames to upright RGB, and RGB to what an encoder takes, on any thread."""

import threading
from typing import Any

import numpy as np

from lmlt_arch.images.raster import Pixels, is_grey, upright
from lmlt_arch.videos.encoding import Encoding
from lmlt_arch.videos.properties import FULL, StreamProperties, coding_of
from lmlt_arch.videos.pyav import EXACT, av


class ToRgb(threading.local):
    """Gives a frame the size of the video's first, as a player would show it."""

    def __init__(self, properties: StreamProperties) -> None:
        self.properties = properties
        self.converter = av.video.reformatter.VideoReformatter()

    def __call__(self, frame: Any) -> Pixels:
        properties = self.properties
        frame.colorspace, range_ = coding_of(frame)
        if frame.format.is_rgb:  # on the way to planes, FFmpeg would not stretch 5 or 10 bits
            layout = "rgb48le" if properties.deep else "rgb24"
            frame = frame.reformat(format=layout, interpolation=EXACT, threads=1)
        # FFmpeg gives the same values three times as fast in planes as interleaved.
        planar = self.converter.reformat(
            frame,
            *properties.stored_size,
            "gbrp16le" if properties.deep else "gbrp",
            src_color_range=range_,
            interpolation=EXACT,
            threads=1,
        )
        green, blue, red = (values_of(plane, properties.deep) for plane in planar.planes)
        shown = [plane[properties.crop] for plane in (red, green, blue)]
        return np.stack([upright(each, properties.orientation) for each in shown]).transpose(
            1, 2, 0
        )


def values_of(plane: Any, deep: bool) -> Pixels:
    """Returns a view of one plane of a frame, without the padding of its rows."""
    values = np.frombuffer(plane, np.uint16 if deep else np.uint8)
    return values.reshape(plane.height, -1)[:, : plane.width]


class FromRgb(threading.local):
    """Gives an upscaled image the size and the pixel format of the output."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self.converter = av.video.reformatter.VideoReformatter()
        self.chroma_siting: Any = None

    def __call__(self, pixels: Pixels) -> Any:
        encoding = self.encoding
        is_deep = pixels.itemsize > 1
        if encoding.pixel_format == "gray16le" and is_deep and is_grey(pixels):
            # FFmpeg's conversion from RGB is not exact.
            frame = av.VideoFrame.from_ndarray(pixels[..., 0].copy(), "gray16le")
        else:
            layout = "rgb48le" if is_deep else "rgb24"
            frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), layout)
            frame = self._with_chroma_at_left(frame)
        frame.colorspace = encoding.matrix  # the one to convert to: RGB itself has none
        height, width = encoding.size
        return self.converter.reformat(
            frame,
            width,
            height,
            encoding.pixel_format,
            src_color_range=FULL,
            dst_color_range=encoding.range,
            interpolation=EXACT,
            threads=1,
        )

    def _with_chroma_at_left(self, frame: Any) -> Any:
        """Sites chroma on the left pixel, as players expect. Only a filter can ask for that."""
        if self.chroma_siting is None:
            graph = av.filter.Graph()
            graph.threads = 1
            source = graph.add_buffer(template=frame, time_base=1 / self.encoding.rate)
            setting = graph.add("setparams", "chroma_location=left")
            sink = graph.add("buffersink")
            graph.link_nodes(source, setting, sink).configure()
            self.chroma_siting = graph
        self.chroma_siting.push(frame)
        return self.chroma_siting.pull()
