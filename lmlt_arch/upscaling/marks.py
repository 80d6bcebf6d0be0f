"""Telling our earlier outputs from the user's own files."""

from contextlib import suppress
from pathlib import Path

from lmlt_arch.common.errors import UserError
from lmlt_arch.videos.formats import is_video

MARK = "lmlt-arch upscale"
XMP = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" '
    f'xmp:CreatorTool="{MARK}"/></rdf:RDF></x:xmpmeta>'
).encode()


def is_our_output(path: Path) -> bool:
    """An editor rewrites a file's XMP, or drops it, and from then on the file is the user's."""
    with suppress(UserError):
        if is_video(path):
            from lmlt_arch.videos.reading import encoder_of

            return encoder_of(path) == MARK
        from lmlt_arch.images.reading import read_xmp

        return read_xmp(path) == XMP
    return False
