"""The one representation of a radial basis expansion that is followed by a linear map."""

from dataclasses import dataclass

from fastgd.arrays import Array


@dataclass(frozen=True, eq=False)
class RadialProjection:
    """Maps a row b to the sum over l of exp(-|b * scales - landmarks[l]|^2) * coefficients[l]."""

    scales: Array  # (p,)
    landmarks: Array  # (L, p)
    coefficients: Array  # (L, r)
