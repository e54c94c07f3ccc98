"""Whole networks train on the kernels as they do on plain PyTorch."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import stereosr_kernels as sk
import stereosr_models as sm
from benchmarks.case import randomise

NETWORKS = {
    "cvhssr-t": {"width": 16, "depth": 2, "stochastic_depth": 0.2},
    "nafssr-t": {"width": 16, "depth": 2},
    "swinfsr-s": {"width": 16, "depth": 1, "layers": 2, "heads": 2},
}


def batch(size):
    sharp = F.interpolate(torch.rand(size, 6, 6, 15), scale_factor=4, mode="nearest")
    return F.avg_pool2d(sharp, 2), sharp


def loss_curve(model, steps):
    torch.manual_seed(1)
    optimiser, curve = torch.optim.AdamW(model.parameters(), lr=2e-3), []
    for _ in range(steps):
        small, sharp = batch(2)
        optimiser.zero_grad()
        loss = F.mse_loss(model(small), sharp)
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return torch.tensor(curve)


@pytest.mark.parametrize("name", NETWORKS)
def test_loss_curve_follows_the_reference(name):
    model = sm.build(name, scale=2, **NETWORKS[name])
    with sk.backend("reference"):
        expected = loss_curve(copy.deepcopy(model), 40)
    assert expected[-5:].mean() < 0.7 * expected[0]
    torch.testing.assert_close(loss_curve(model, 40), expected, rtol=1e-3, atol=0)


def gradients_on_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    for name in NETWORKS:
        model, small, sharp = torch.load(folder / f"{name}.pt", weights_only=False)
        parallel = DistributedDataParallel(model)
        for _ in range(2):  # a parameter without a gradient shows on the second step
            parallel.zero_grad()
            F.mse_loss(parallel(small.chunk(2)[rank]), sharp.chunk(2)[rank]).backward()
        torch.save([parameter.grad for parameter in model.parameters()], folder / f"{name}-{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_give_the_gradients_of_one(tmp_path):
    expected = {}
    for name, options in NETWORKS.items():
        model, (small, sharp) = randomise(sm.build(name, scale=2, **options)).eval(), batch(4)
        torch.save((model, small, sharp), tmp_path / f"{name}.pt")
        F.mse_loss(model(small), sharp).backward()
        expected[name] = [parameter.grad for parameter in model.parameters()]
    torch.multiprocessing.spawn(gradients_on_rank, (tmp_path,), nprocs=2)
    for name, gradients in expected.items():
        for rank in range(2):
            torch.testing.assert_close(torch.load(tmp_path / f"{name}-{rank}.pt"), gradients, rtol=1e-3, atol=1e-5)
