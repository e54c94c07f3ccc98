import torch
from hypothesis import given
from hypothesis import strategies as st

from stereosr_kernels.nn.cross_view import stack_views
from stereosr_kernels.runtime.layout import arrange


@given(shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 20), st.integers(1, 20)))
def test_arranging_is_contiguous_in_either_layout(device, shape):
    x = torch.randn(shape, device=device, requires_grad=True)
    there = arrange(x)
    back = arrange(there, channels_last=False)
    assert there.is_contiguous(memory_format=torch.channels_last)
    assert back.is_contiguous()
    assert torch.equal(there, x)
    assert torch.equal(back, x)
    assert torch.equal(torch.autograd.grad(back, x, x.detach())[0], x)


@torch.no_grad()
def test_only_neighbouring_halves_are_stacked_without_a_copy():
    batch = torch.randn(6, 3, 4, 5)
    assert stack_views(batch[2:4], batch[4:]).data_ptr() == batch[2].data_ptr()
    for left, right in [
        (batch[2:4], batch[4:]),
        (batch[4:], batch[2:4]),
        (batch[:2], batch[4:]),
        (batch[:2, :, :2], batch[2:4, :, :2]),
    ]:
        assert torch.equal(stack_views(left, right), torch.cat([left, right]))
