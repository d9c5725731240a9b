"""The record of a build: what it was made from, and a checksum of each file."""

from __future__ import annotations

import json
import os
import struct
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Stamp:
    sources: str = ""
    host: str = ""
    """The identity of the C++ compiler and its flags."""
    device: str = ""
    """That of nvcc and its flags, or of the circumstances in which it was at fault."""
    architectures: str = ""
    cuda: bool = False
    fault: str = ""
    """Why the nvcc that was found could not be used."""
    checksums: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def read(path: Path) -> Stamp:
        """One that is missing or damaged vouches for nothing."""
        try:
            stamp = Stamp(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return Stamp()
        types = [[*map(type, vars(each).values())] for each in (stamp, Stamp())]
        return stamp if types[0] == types[1] else Stamp()

    def encoded(self) -> bytes:
        return json.dumps(asdict(self), indent=1, sort_keys=True).encode()

    def vouches_for(self, binary: Path) -> bool:
        """Loading a binary that is cut short would end the process with SIGBUS."""
        expected = str(self.checksums.get(binary.name, ""))
        if not expected or not binary.is_file():
            return False
        if expected.startswith(f"{binary.stat().st_size}:"):
            return checksum(binary) == expected
        # Packagers rewrite binaries, with strip or patchelf.
        return is_whole_elf(binary)


def checksum(path: Path) -> str:
    """The size and the CRC-32, as in `18432:9ae0daaf`."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"


def is_whole_elf(path: Path) -> bool:
    """Whether a 64-bit ELF file holds its table of sections, which comes last."""
    with path.open("rb") as file:
        header, size = file.read(64), file.seek(0, os.SEEK_END)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        return False
    start, entry_size, entries = struct.unpack_from("=Q10xHH", header, 0x28)
    return bool(start + entry_size * entries <= size)
