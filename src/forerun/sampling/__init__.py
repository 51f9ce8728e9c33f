"""From a row of logits to a token."""

from forerun.sampling.options import SamplingOptions
from forerun.sampling.sampler import Sampler

__all__ = ["Sampler", "SamplingOptions"]
