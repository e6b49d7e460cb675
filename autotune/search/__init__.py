"""What to boot next, and how long to probe it."""

from autotune.search.proposal import Ask, Proposal, Wait
from autotune.search.schedule import propose

__all__ = ["Ask", "Proposal", "Wait", "propose"]
