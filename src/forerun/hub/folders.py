"""A local folder as a model: a checkpoint, which is converted and cached, or GGUF files, which are used in place."""

import hashlib
from pathlib import Path

from forerun.hub.cache import SourceCache, default_conversion
from forerun.hub.listing import GGUFListing, Located
from forerun.hub.names import naming_errors


def locate(folder: Path, quant: str | None) -> Located:
    """A checkpoint is converted again whenever its files have changed."""
    with naming_errors(folder):
        if found := _ready(folder, quant):
            return found

        from forerun.hub.conversion import convert

        folder = folder.resolve()
        store = SourceCache(folder)
        with store.locked() as scratch:
            if found := _ready(folder, quant):  # another process made it while this one waited
                return found
            quant, files = convert(folder, folder.name, quant, scratch, _fingerprint(folder))
            return store.add(quant, files)


def preview(folder: Path, quant: str | None) -> Located:
    with naming_errors(folder):
        if found := _ready(folder, quant):
            return found

        from forerun.hub import conversion

        return conversion.preview(folder, folder.resolve().name, quant, folder.resolve())


def _ready(folder: Path, quant: str | None) -> Located | None:
    listing = GGUFListing.of_folder(folder)
    if not any(folder.glob("*.safetensors")) and (listing.offers(quant) or listing.has_choice()):
        return listing.locate(quant)
    store, name = SourceCache(folder.resolve()), f"{_fingerprint(folder)}.gguf"
    current = [cached for cached in store.quants() if (store.folder / cached / name).exists()]
    if quant is None and current and (first := store.find(current[0])):
        quant = default_conversion(first)
        if quant == current[0]:
            return first
    return store.find(quant) if quant in current else None


def _fingerprint(folder: Path) -> str:
    """Changes when a file that conversion may read does. Hashing the contents would take seconds at every start."""
    endings = (".json", ".safetensors", ".bin", ".model", ".jinja", "merges.txt", "vocab.txt")
    digest = hashlib.sha256()
    for path in sorted([*folder.iterdir(), *folder.glob("*Pooling/*"), *folder.glob("*_Dense/*")]):
        if path.name.endswith(endings) and path.is_file():
            status = path.stat()
            digest.update(ascii((path.name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]
