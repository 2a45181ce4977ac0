"""The GP-ODE paper's baseline: a VAE is trained on single frames first, and then frozen."""

import torch
from torch.distributions import Normal, kl_divergence

import pyro_gpode as pg
from pyro_gpode.guides.encoders import ConvEncoder
from pyro_gpode.models import LatentModel

EPOCHS = 20


def build_model(data: pg.Sequences) -> LatentModel:
    sizes = {"prior": "rbf", "latent_dim": 6, "context": 1, "guide_start": "guess"}
    untrained = pg.build_model(data, encoder="conv", **sizes)
    encoder, decoder = ConvEncoder(untrained), untrained.decoder
    frames = torch.tensor(data.y[data.observed])[:, None]
    adam = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 2e-3)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(frames)).split(128):
            y, nothing = frames[rows], torch.zeros(len(rows), 1)
            state = Normal(*encoder(y, torch.ones_like(y).bool(), nothing, nothing))
            fit = untrained.likelihood(decoder(state.rsample())).log_prob(y[:, 0]).sum()
            adam.zero_grad()
            (kl_divergence(state, Normal(0.0, 1.0)).sum() - fit).backward()
            adam.step()
    return pg.build_model(
        data, encoder=encoder.requires_grad_(False), decoder=decoder.requires_grad_(False), **sizes
    )
