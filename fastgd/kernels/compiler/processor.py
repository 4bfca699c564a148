"""The register block and the integer product instruction of each processor family."""

from typing import NamedTuple

from fastgd.kernels.compiler.target import get_target

PANEL_ROWS = 4  # matrix rows in one register block, on every processor


class IntegerProduct(NamedTuple):
    """A processor's multiply-add instruction for `element_bits`-bit integers packed in 32-bit words."""

    element_bits: int
    instruction: str | None  # an LLVM intrinsic for unsigned times signed; None lets LLVM select instructions
    speedup: float  # approximate throughput relative to float32
    left_offset: int = 0  # added to the left integers, to make them unsigned
    narrow_step_count: int = 0  # steps that are summed in 16 bits before widening; 0 if all sums have 32 bits

    @property
    def integers_per_word(self) -> int:
        return 32 // self.element_bits


_BYTE_PRODUCT = IntegerProduct(8, "x86.avx512.vpdpbusd", speedup=4, left_offset=128)
_INT16_PRODUCT = IntegerProduct(16, None, speedup=1.5)  # pmaddwd and an addition
_NARROW_PRODUCT = IntegerProduct(8, "x86.avx2.pmadd.ub.sw", speedup=3, left_offset=80, narrow_step_count=4)


class TileShape(NamedTuple):
    """A register block of 4 x `vector_count` accumulators. Its operands need `vector_count` + 1 more registers."""

    vector_bits: int
    vector_count: int
    integer_product: IntegerProduct
    narrow_product: IntegerProduct | None = None  # faster, but only for small integers

    def get_lane_count(self, itemsize: int) -> int:
        """Return the number of elements of `itemsize` bytes in one tile row."""
        return self.vector_count * self.vector_bits // (8 * itemsize)


TILE_SHAPES = {
    "avx512vnni": TileShape(vector_bits=512, vector_count=4, integer_product=_BYTE_PRODUCT),
    "avx512": TileShape(vector_bits=512, vector_count=4, integer_product=_INT16_PRODUCT),
    "avxvnni": TileShape(vector_bits=256, vector_count=3, integer_product=_BYTE_PRODUCT),
    "avx2": TileShape(
        vector_bits=256,
        vector_count=3,
        integer_product=_INT16_PRODUCT._replace(speedup=1.7),
        narrow_product=_NARROW_PRODUCT,
    ),
    "neon": TileShape(vector_bits=128, vector_count=4, integer_product=_INT16_PRODUCT._replace(speedup=1)),
    "generic": TileShape(vector_bits=128, vector_count=2, integer_product=_INT16_PRODUCT),
}


def get_processor_family(triple: str, features: str) -> str:
    """Return the key of `TILE_SHAPES` for the LLVM target `triple` and the comma-separated `features`."""
    flags = features.split(",")
    if triple.startswith(("aarch64", "arm64")):
        return "neon"
    if "+avx512f" in flags:
        return "avx512vnni" if "+avx512vnni" in flags else "avx512"
    if "+avx2" in flags:
        return "avxvnni" if "+avxvnni" in flags else "avx2"
    return "generic"


# Numba's target, not the host's, so that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES apply.
TARGET: tuple[str, str, str] = get_target()
TILE = TILE_SHAPES[get_processor_family(TARGET[0], TARGET[2])]
