"""OTF2 archives, as Score-P and EZTrace write them."""

from simspt.formats.otf2.reader import read_otf2

__all__ = ["read_otf2"]
