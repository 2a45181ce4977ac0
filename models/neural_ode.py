"""A control for images: the default's encoder and decoder, with a neural network as the field.

The network trains on the codes, by rollouts of a few frames, for as long as the default fit takes.
"""

import copy
import time
from dataclasses import replace

import torch
from torch import Tensor, nn

import pyro_gpode as pg
from pyro_gpode.fields.drawn import DrawnField, Function
from pyro_gpode.models import GPODE, Batch, LatentModel
from pyro_gpode.solvers.reference import rk4_step

WIDTH, WINDOWS, ROWS, RATE = 128, 128, 8, 3e-3
STEPS_PER_FRAME = 2


class NeuralODE(GPODE):
    def __init__(self, like: LatentModel) -> None:
        plan = like.plan.because("as in training", max_step=like.scaling.spacing / STEPS_PER_FRAME)
        super().__init__(
            plan, like.scaling, like.process, like.decoder, like.likelihood, like.features
        )
        self.gaussian = like.gaussian
        layers = nn.Linear(plan.latent_dim, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.SiLU()
        self.network = nn.Sequential(*layers, nn.Linear(WIDTH, like.process.outputs))
        self.network[-1].weight.data.mul_(0.1)

    def field(self, sites: dict[str, Tensor]) -> DrawnField:
        def rate(x: Tensor) -> Tensor:
            return self.network(x[..., : self.plan.latent_dim])

        return replace(super().field(sites), terms={"network": (Function(rate),)})

    def train_on_codes(self, batch: Batch, seconds: float) -> None:
        codes, t = batch.codes[..., : self.coding.size], batch.t.float()
        optimizer, started = torch.optim.Adam(self.network.parameters()), time.monotonic()
        with torch.no_grad():
            field = self.field(self.sample_field())
        while (progress := (time.monotonic() - started) / seconds) < 1:
            optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - progress))
            first = torch.randint(t.shape[1] - ROWS, (WINDOWS, 1))
            index = torch.randint(len(t), (WINDOWS, 1)), first + torch.arange(ROWS + 1)
            seen, gaps = codes[index], t[index].diff()[..., None]
            slopes = seen.diff(dim=1) / gaps
            speed = (slopes[:, 0] * gaps[:, 1] + slopes[:, 1] * gaps[:, 0]) / gaps[:, :2].sum(1)
            state = torch.cat([seen[:, 1], speed][: self.plan.order], -1).nan_to_num()[None]
            misses = []
            for row in range(1, ROWS):
                for _ in range(STEPS_PER_FRAME):
                    state = rk4_step(field, state, gaps[:, row] / STEPS_PER_FRAME)
                misses.append(state[0, :, : seen.shape[-1]] - seen[:, row + 1].nan_to_num())
            optimizer.zero_grad()
            (torch.stack(misses, 1) * seen[:, 2:].isfinite()).abs().mean().backward()
            optimizer.step()
        self.network.requires_grad_(False)


def build_model(data: pg.Sequences) -> LatentModel:
    started = time.monotonic()
    default = pg.fit(data, model="ode", effects=0, steps=1, progress=False).model
    model = NeuralODE(copy.deepcopy(default))  # a result's own model never changes
    model.train_on_codes(model.batch(data), time.monotonic() - started)
    return model
