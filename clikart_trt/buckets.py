"""The few sizes to which steps are padded, so that their shapes repeat."""

# Up to about this many tokens a product takes as long as reading its weights, so padding is free
# and buckets may double. Past it each padding token costs compute, so they grow by a quarter.
FREE_TOKENS = 64
SMALLEST_PREFILL = 16


def round_up(size: int) -> int:
    """To 1, 2, 4 ... 64, a multiple of 64 up to 512, and then one of four sizes per doubling."""
    power = 1 << (size - 1).bit_length()
    step = power if size <= FREE_TOKENS else max(FREE_TOKENS, power // 8)
    return -(-size // step) * step


def bucket_sizes(least: int, most: int) -> list[int]:
    """Every bucket from that of `least` on. The last is `most` itself."""
    sizes = [min(round_up(least), most)]
    while sizes[-1] < most:
        sizes.append(min(round_up(sizes[-1] + 1), most))
    return sizes
