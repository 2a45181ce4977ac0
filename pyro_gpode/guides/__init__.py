"""Variational families: for the field, for initial states, and the encoders behind them.

It imports `models`, and trains nothing.
"""

from pyro_gpode.guides.guide import Guide, autoguide
from pyro_gpode.guides.inducing import Diagonal, Full, InducingGuide, MeanField
from pyro_gpode.guides.states import MAP, Amortized, PerSequence, StateGuide

__all__ = [
    "MAP",
    "Amortized",
    "Diagonal",
    "Full",
    "Guide",
    "InducingGuide",
    "MeanField",
    "PerSequence",
    "StateGuide",
    "autoguide",
]
