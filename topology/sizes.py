"""Formats byte counts for people."""

UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def show_bytes(count: int) -> str:
    power = min(max(abs(count).bit_length() - 1, 0) // 10, len(UNITS) - 1)
    value = count / 1024**power
    decimals = 0 if power == 0 or value >= 100 else 1
    return f"{value:.{decimals}f} {UNITS[power]}"
