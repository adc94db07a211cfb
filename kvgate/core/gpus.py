"""The GPUs that kernels can be compiled for without one."""

from typing import NamedTuple


class Gpu(NamedTuple):
    product: str
    backend: str
    arch: int | str
    warp: int
    shared_memory: int  # bytes that one program may use
    sms: int


GPUS = {
    "sm80": Gpu("NVIDIA A100", "cuda", 80, 32, 166_912, 108),
    "sm86": Gpu("NVIDIA A10", "cuda", 86, 32, 101_376, 84),
    "sm89": Gpu("NVIDIA L40S", "cuda", 89, 32, 101_376, 128),
    "sm90": Gpu("NVIDIA H100", "cuda", 90, 32, 232_448, 132),
    "sm100": Gpu("NVIDIA B200", "cuda", 100, 32, 232_448, 148),
    "gfx942": Gpu("AMD Instinct MI300X", "hip", "gfx942", 64, 65_536, 304),
    "gfx950": Gpu("AMD Instinct MI355X", "hip", "gfx950", 64, 163_840, 256),
    "gfx1100": Gpu("AMD Radeon RX 7900 XTX", "hip", "gfx1100", 32, 65_536, 48),
}
USUAL = ("sm80", "sm90", "sm100", "gfx942", "gfx950", "gfx1100")
