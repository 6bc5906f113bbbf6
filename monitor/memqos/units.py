"""Sizes, durations and untrusted text, as people read them."""

_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def format_bytes(count: int) -> str:
    """1572864 -> "1.5 MiB"."""
    value = float(count)
    for unit in _BYTE_UNITS:
        if abs(round(value, 1)) < 1024 or unit == _BYTE_UNITS[-1]:
            break
        value /= 1024
    return f"{value:.1f}".removesuffix(".0") + f" {unit}"


def format_duration(seconds: float) -> str:
    """0.25 -> "250 ms", 1.5 -> "1.5 s", 3900 -> "1 h 5 min"."""
    if seconds < 0:
        return "-" + format_duration(-seconds)
    if 0 < round(seconds * 1000) < 1000:
        return f"{round(seconds * 1000)} ms"
    if round(seconds, 1) < 10:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    rest = round(seconds)
    parts: list[tuple[int, str]] = []
    for unit, size in _TIME_UNITS:
        if rest >= size or parts:
            count, rest = divmod(rest, size)
            parts.append((count, unit))
    return " ".join(f"{count} {unit}" for count, unit in parts[:2] if count)


def printable(text: str) -> str:
    """Spell out what a terminal or log would act on: controls, escapes, bidi marks, surrogates."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(value: object) -> str:
    """A value from a user's file, short and safe enough to repeat in a message."""
    text = str(value)
    return '"' + printable(text if len(text) <= 60 else text[:57] + "...") + '"'
