import pytest
import torch

from stereosr_models.training.lion import Lion


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_the_bits_and_state_are_lion_pytorchs(weight_decay):
    """CVHSSR was trained with that package, and so were runs whose checkpoints must still resume."""
    start, gradients = torch.randn(1001), torch.randn(30, 1001) * torch.logspace(-8, 0, 1001)
    gradients[:, :10] = 0

    def run(kind):
        parameter = torch.nn.Parameter(start.clone())
        optimiser = kind([parameter], lr=5e-4, betas=(0.9, 0.999), weight_decay=weight_decay)
        for gradient in gradients:
            parameter.grad = gradient.clone()
            optimiser.step()
            optimiser.param_groups[0]["lr"] *= 0.9
        return parameter, optimiser.state[parameter]

    torch.testing.assert_close(run(Lion), run(pytest.importorskip("lion_pytorch").Lion), atol=0, rtol=0)
