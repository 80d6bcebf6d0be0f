"""Runs frames through a chain of FFmpeg's filters."""

import gc
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from lmlt_arch.videos.pyav import av


def filtered(frames: Iterable[Any], *filters: str) -> Iterator[Any]:
    """Yields the output of the filters, each of which is written as `name=options`.

    The frames must have one size and format.
    """
    frames = iter(frames)
    first = next(frames, None)
    if first is None:
        return
    graph = _graph(first, filters)
    for frame in chain([first], frames, [None]):
        graph.push(frame)
        while True:
            try:
                yield graph.pull()
            except (av.BlockingIOError, av.EOFError):
                break
    del graph
    gc.collect(1)  # a graph is a reference cycle, which holds frames and threads


def _graph(template: Any, filters: Iterable[str]) -> Any:
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{template.width}x{template.height}",
        pix_fmt=template.format.name,
        time_base=str(template.time_base),
        frame_rate=str(1 / template.time_base),  # right for `decimate`, which alone reads it
        colorspace=str(template.colorspace),
        range=str(template.color_range),
    )
    nodes = [graph.add(*each.split("=", 1)) for each in (*filters, "buffersink")]
    graph.link_nodes(source, *nodes)
    graph.configure()
    return graph
