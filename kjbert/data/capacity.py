"""How many tokens of a device's share go through a step at a time."""

from kjbert.data.packing import Capacity, capacity_for
from kjbert.spec import Architecture

TILE_TOKENS = 512  # with padding, for the stock backbone
_ACTIVATION_BYTES = 320 << 20  # for one device's backward pass
_MOST_TOKENS = 4096  # of a tile; more only leave the caches


def plan_capacity(
    architecture: Architecture, tokens: int, examples: int, longest: int, pack: bool = True
) -> Capacity:
    """For a device's share of at most that many tokens and examples."""
    if not pack:
        rows = min(examples, max(1, TILE_TOKENS // longest))
        return Capacity(rows * longest, rows, longest, -(-examples // rows))
    hidden, inner = architecture.hidden_size, architecture.intermediate_size
    layers = max(1, architecture.num_hidden_layers - (architecture.head == "pooled"))
    token_bytes = 4 * layers * (8 * hidden + inner)
    token_bytes += 2 * architecture.vocab_size * (architecture.head == "words")  # the picks' logits
    # A single tile needs no second gradient to add up in, so it may have that memory too.
    gradient_bytes = 4 * layers * hidden * (4 * hidden + 2 * inner)
    alone = tokens * token_bytes <= _ACTIVATION_BYTES + gradient_bytes
    size = min(_MOST_TOKENS, tokens if alone else _ACTIVATION_BYTES // token_bytes)
    rows = -(-2 * examples * size // tokens)
    return capacity_for(tokens, examples, longest, Capacity(size, rows, longest))
