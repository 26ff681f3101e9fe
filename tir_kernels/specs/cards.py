"""The limits of a card that decide which configs fit it."""

from dataclasses import dataclass

KIB = 1024
# The most that one thread block may ask for, by compute capability (CUDA programming guide, technical specifications).
SHARED_BYTES = {80: 163 * KIB, 86: 99 * KIB, 87: 163 * KIB, 89: 99 * KIB, 90: 227 * KIB, 100: 227 * KIB}
LEAST_SHARED_BYTES = min(SHARED_BYTES.values())


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 80 for compute capability 8.0; 0 for the CPU
    multiprocessors: int

    @property
    def shared_bytes(self) -> int:
        """A card that is not listed is given the least that any since Ampere has."""
        return SHARED_BYTES.get(self.capability, LEAST_SHARED_BYTES)


CPU = Card("cpu", 0, 1)
CARDS = {
    "A100": Card("NVIDIA A100", 80, 108),
    "A10": Card("NVIDIA A10", 86, 72),
    "L4": Card("NVIDIA L4", 89, 58),
    "H100": Card("NVIDIA H100 80GB HBM3", 90, 132),
    "H200": Card("NVIDIA H200", 90, 132),
}
