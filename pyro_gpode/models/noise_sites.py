"""The sites of the noise, and their prior. They hold standard deviations in the model's units."""

import math

import pyro.distributions as dist
import torch
from torch.distributions import Distribution

STEADY, GROWING, PROCESS = "measurement_noise", "growing_noise", "process_noise"

LOADINGS = "loadings"
"""An affine map that is added to a learned decoder's output, and so holds its uncertainty."""

DECODER_DRAW = "draw_decoder"
"""Standard noise, which `LastLayerPosterior` turns into a draw of a dense decoder's last layer."""

USUAL, PRIOR_SPREAD = 0.05, 2.0
"""The median, and the spread of the logarithm."""


def noise_prior(count: int) -> Distribution:
    return dist.LogNormal(torch.full((count,), math.log(USUAL)), PRIOR_SPREAD).to_event(1)
