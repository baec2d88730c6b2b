"""diag(r) X, which applies each token's factor to the small side of a gradient matmul."""

import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices
from nlm.kernels.runtime.launch import count_tiles, launch

ROWS, COLUMNS = 16, 128


@triton.jit(do_not_specialize=["N"])
def nlm_scale_rows(
    source: tl.tensor, scale: tl.tensor, out: tl.tensor, N: tl.tensor,
    source_row: tl.tensor, source_step: tl.tensor, scale_step: tl.tensor,
    D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """out = scale * [source, 1, 0, 0, ...]. A program owns ROWS x COLUMNS entries."""
    n = indices(tl.program_id(0) * ROWS, ROWS)[:, None]
    d = indices(tl.program_id(1) * COLUMNS, COLUMNS)[None, :]
    values = tl.load(source + n * source_row + d * source_step, (n < N) & (d < D), 0.0)
    factor = tl.load(scale + n * scale_step, n < N, 0.0)
    values = tl.where(d == D, 1.0, values.to(tl.float32)) * factor
    tl.store(out + n * WIDTH + d, tl.where(factor == 0.0, 0.0, values), (n < N) & (d < WIDTH))


def scale_rows(source: Tensor, scale: Tensor, out: Tensor) -> None:
    """Fill the contiguous `out`, which may be `source`. A scale of 0 gives 0 even from a NaN.

    If `out` is wider than `source`, its next column gets the scale itself, and the rest zeros.
    """
    N, width = out.shape
    launch(
        nlm_scale_rows, (count_tiles(N, ROWS), count_tiles(width, COLUMNS)), out.device,
        source, scale, out, N, *source.stride(), scale.stride(0),
        D=source.shape[1], WIDTH=width, ROWS=ROWS, COLUMNS=COLUMNS,
    )  # fmt: skip
