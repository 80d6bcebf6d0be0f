"""Keeps the part of a file's XMP that is still true once its pixels have changed."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
# Other namespaces hold previews, depth maps, crops and edits of the old pixels.
_KEPT = {
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "plus": "http://ns.useplus.org/ldf/xmp/1.0/",
    "cc": "http://creativecommons.org/ns#",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "GPano": "http://ns.google.com/photos/1.0/panorama/",
}
_OUTDATED = ("Thumbnails", "PageInfo", "DocumentAncestors", "ImageRegion", "TextLayers")
for _prefix, _uri in (_KEPT | {"x": "adobe:ns:meta/"}).items():
    ElementTree.register_namespace(_prefix, _uri)  # some viewers look for the usual prefixes


def _properties(root: ElementTree.Element) -> Iterator[ElementTree.Element]:
    """Yields each property as an element. XMP may also write one as an attribute."""
    for rdf in root.iter(f"{{{_RDF}}}RDF"):
        for description in rdf:
            for name, value in description.attrib.items():
                if name.startswith("{") and not name.startswith(f"{{{_RDF}}}"):
                    element = ElementTree.Element(name)
                    element.text = value
                    yield element
            yield from description


def _packet(properties: list[ElementTree.Element]) -> bytes:
    root = ElementTree.Element("{adobe:ns:meta/}xmpmeta")
    rdf = ElementTree.SubElement(root, f"{{{_RDF}}}RDF")
    about = {f"{{{_RDF}}}about": ""}
    ElementTree.SubElement(rdf, f"{{{_RDF}}}Description", about).extend(properties)
    return ElementTree.tostring(root, "unicode").encode() if properties else b""


def kept_xmp(packet: bytes) -> tuple[bytes, list[str]]:
    """Returns a packet of the rights, descriptions and panorama tags, and names what it drops."""
    packet = packet.strip(b"\0 \r\n")
    if not packet:
        return b"", []
    try:
        parser: Any = ElementTree.iterparse(io.BytesIO(packet), ["start-ns"])
        prefixes = {uri: prefix for _, (prefix, uri) in parser}
        properties = list(_properties(parser.root))
    except (ElementTree.ParseError, LookupError, ValueError):
        return b"", ["its XMP, which is corrupt"]
    kept = []
    dropped = set()
    for element in properties:
        uri, _, name = element.tag[1:].partition("}")
        if uri in _KEPT.values() and name not in _OUTDATED:
            kept.append(element)
        else:
            dropped.add(name if uri in _KEPT.values() else str(prefixes.get(uri, uri)))
    return _packet(kept), [f"XMP's {', '.join(sorted(dropped))}"] if dropped else []


def _parsed(packet: bytes) -> list[ElementTree.Element]:
    return list(_properties(ElementTree.fromstring(packet))) if packet else []


def _is_of_panorama(element: ElementTree.Element) -> bool:
    return element.tag.startswith(f"{{{_KEPT['GPano']}}}")


def panorama_xmp(packet: bytes) -> bytes:
    """Returns a packet of only the panorama's tags, without their dates."""
    panorama = filter(_is_of_panorama, _parsed(packet))
    return _packet([element for element in panorama if not element.tag.endswith("Date")])


def resized_xmp(packet: bytes, across: float, down: float) -> bytes:
    """Scales the panorama tags that count pixels."""
    properties = _parsed(packet)
    for element in filter(_is_of_panorama, properties):
        if element.tag.endswith("Pixels"):
            factor = across if element.tag.endswith(("WidthPixels", "LeftPixels")) else down
            with suppress(ValueError, OverflowError):
                element.text = str(round(float(element.text or "") * factor))
    return _packet(properties)
