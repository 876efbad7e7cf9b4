"""The names by which the GPU's screens are tested and withdrawn. They need no import of Triton."""

BOX_SCREEN = "the box screen"


def tensor_screen_name(norm: float | None, in_bytes: bool = False) -> str:
    """Return the name of the tensor screen for that norm, whose precision is part of it."""
    precision = "float32" if norm != 2 else "int8" if in_bytes else "float16"
    return f"the {precision} screen"
