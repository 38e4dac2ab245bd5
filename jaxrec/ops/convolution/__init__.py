"""NextItNet's residual blocks as fused kernels. `layers.nextitnet` has their reference implementation."""

SHARED_TILES = 26  # Tiles of 64 x 64 bfloat16 values that fit a multiprocessor's 227 KiB.
MIN_STAGES = 3  # Weight buffers for each warpgroup. The backward kernel reuses them for its column sums.


def fits_hopper(width: int, kernel_size: int) -> bool:
    """Returns whether a layer's warpgroups fit one thread block, and its taps that block's shared memory."""
    group_count = -(-width // 64)
    return group_count <= 4 and group_count * (kernel_size + MIN_STAGES) <= SHARED_TILES
