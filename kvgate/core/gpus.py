"""The chips that kernels can be compiled for without one."""

from typing import NamedTuple


class Chip(NamedTuple):
    backend: str
    arch: int | str
    warp: int
    shared_memory: int  # bytes that one program may use
    processors: int


GPUS = {
    "sm80": Chip("cuda", 80, 32, 166_912, 108),
    "sm86": Chip("cuda", 86, 32, 101_376, 84),
    "sm89": Chip("cuda", 89, 32, 101_376, 128),
    "sm90": Chip("cuda", 90, 32, 232_448, 132),
    "sm100": Chip("cuda", 100, 32, 232_448, 148),
    "gfx942": Chip("hip", "gfx942", 64, 65_536, 304),
    "gfx950": Chip("hip", "gfx950", 64, 163_840, 256),
    "gfx1100": Chip("hip", "gfx1100", 32, 65_536, 48),
}
USUAL = ("sm80", "sm90", "sm100", "gfx942", "gfx950", "gfx1100")
