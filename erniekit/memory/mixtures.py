"""What a layer of experts holds during a step, in numbers of values."""

from erniekit.models.mixture.shape import MixtureShape


def kept_values(shape: MixtureShape, value_bytes: int) -> float:
    """For each position, until the backward pass."""
    experts = shape.experts
    # The router computes in float32, and each pair has four indices.
    routing = 4 * (2 * experts.count + shape.hidden_size * (value_bytes != 4)) + 48 * experts.chosen
    return 2 * experts.chosen * experts.width + routing / value_bytes


def passing_values(
    shape: MixtureShape, positions: float, *, by_expert: bool, is_trained: bool, is_adapted: bool
) -> float:
    """At the height of one layer's backward pass. The CPU goes by expert, and a card takes all."""
    experts, hidden = shape.experts, shape.hidden_size
    pairs = positions * (1 if by_expert else experts.chosen)
    rows = pairs * ((3 + is_trained + 3 * is_adapted) * hidden + 8 * experts.width)
    # The experts' gradients are made one by one, and then stacked.
    return rows + is_trained * 2 * experts.count * experts.width * hidden
