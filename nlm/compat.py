"""The names that release 0.1.0 wrote into files. No other module knows them."""

import re

# A field of `Tile`, and its name in tuned tables and JSON.
TILE_FIELDS = {
    "block_m": "rows",
    "block_n": "columns",
    "block_k": "depth",
    "num_warps": "warps",
    "num_stages": "stages",
    "splits": "parts",
    "persistent": "resident",
}


def table_name(kernel: str) -> str:
    """How a key of a tuned table starts."""
    layer = re.fullmatch(r"(.+)-layer-(forward|backward)", kernel)
    return kernel if layer is None else f"walk-{layer[1]}" + "-back" * (layer[2] == "backward")
