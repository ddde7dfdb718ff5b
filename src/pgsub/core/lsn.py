"""Positions in the write-ahead log."""

import re
from typing import Self

from pgsub.core.errors import Usage


class Lsn(int):
    """A position, written as PostgreSQL writes it."""

    __slots__ = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (halves := re.fullmatch(r"([0-9A-Fa-f]{1,8})/([0-9A-Fa-f]{1,8})", text.strip())):
            raise Usage(f"{text!r} is not an LSN", hint="An LSN looks like 0/16B3748.")
        return cls(int(halves[1], 16) << 32 | int(halves[2], 16))

    def __str__(self) -> str:
        return f"{self >> 32:X}/{self & 0xFFFFFFFF:X}"

    __repr__ = __str__


NOWHERE = Lsn(0)
FOREVER = Lsn(2**64 - 1)
