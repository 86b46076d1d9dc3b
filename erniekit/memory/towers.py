"""What a vision model's tower holds during a step, in numbers of values."""

from erniekit.memory.workload import Load
from erniekit.models.vision.shape import TowerShape
from erniekit.ops.two_way import BLOCK_SCORES


def tower_values(shape: TowerShape, load: Load, *, is_trained: bool, recomputes: bool) -> float:
    """A frozen tower computes a few grids at a time, and keeps nothing for the backward pass."""
    # The inputs of norms, products, RoPE, attention and GELU.
    layer = (10 + 4 * bool(shape.rope_theta)) * shape.width + 3 * shape.inner_width
    pixels = 3 * shape.patch**2 * (3 + (shape.frames or 1)) * load.patches
    aligner = 5 * shape.width * (1 + len(shape.taps)) * load.patches
    if not is_trained:
        return pixels + aligner + layer * min(load.patches, 2 * load.grid)
    kept = shape.layers * shape.width + 2 * layer if recomputes else shape.layers * layer
    return (
        pixels + aligner + kept * load.patches + 4 * min(BLOCK_SCORES, shape.heads * load.grid**2)
    )
