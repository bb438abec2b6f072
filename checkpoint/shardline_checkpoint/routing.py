"""How a mixture chooses a token's experts, and weighs them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Routing:
    """An expert's score is a softmax over all the router's logits, or the sigmoid of its own.

    The best are chosen, the lower number among equals. A weight is the score, over the sum of
    the chosen scores if `renormalize`, times `scale`.
    """

    count: int
    chosen: int  # for each token
    renormalize: bool
    sigmoid: bool = False
    scale: float = 1.0
    # Experts lie in equal groups, and only those of the best groups may be chosen. A group is as
    # good as its two best experts together.
    groups: int = 1
    chosen_groups: int = 1

    def __post_init__(self) -> None:
        """Kernels trust these."""
        size = self.count // self.groups
        if self.count % self.groups or self.chosen_groups > self.groups:
            raise ValueError(
                f"{self.count} experts do not make {self.groups} equal groups "
                f"to choose {self.chosen_groups} from"
            )
        if self.has_groups and size < 2:
            raise ValueError("a group needs at least two experts")
        if self.chosen > size * self.chosen_groups:
            raise ValueError(f"there are only {size * self.chosen_groups} experts to choose from")

    @property
    def has_groups(self) -> bool:
        return self.chosen_groups < self.groups
