import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import stereosr_kernels as sk
from benchmarks.case import randomise
from stereosr_kernels.nn import fourier
from tests.support.devices import cpu_and_gpu
from tests.support.modules import check_module

MODULES = {
    "norm": lambda: sk.nn.LayerNorm2d(16),
    "norm_gate": lambda: sk.nn.NormGate(16),
    "lka": lambda: sk.nn.LargeKernelAttention(16),
    "naf": lambda: sk.nn.NAFBlock(16),
    "chimb": lambda: sk.nn.CHIMB(16, pool_box=(3, 4)).eval(),
    "lka_block": lambda: sk.nn.GatedBlock(16, "lka", "simple"),
    "scam": lambda: sk.nn.SCAM(16),
    "cvim": lambda: sk.nn.CVIM(16),
    "rcam": lambda: sk.nn.RCAM(16),
    "fourier": lambda: sk.nn.FourierBlock(16),
    "window_attention": lambda: sk.nn.WindowAttention(16, 2, (5, 7)),
    "swin": lambda: sk.nn.SwinLayer(16, 2, (5, 7), shifted=True),
}
every_module = pytest.mark.parametrize("name", MODULES)


@every_module
def test_matches_float64(device, name):
    check_module(MODULES[name](), (torch.randn(2, 16, 5, 7),), device)


@pytest.mark.parametrize("name", ["chimb", "scam", "cvim", "swin"])
def test_autocast_keeps_a_float32_residual_stream(device, name):
    module, x = MODULES[name](), torch.randn(2, 16, 5, 7)
    check_module(module, (x,), device, torch.bfloat16, autocast=True)
    with torch.autocast(device, torch.bfloat16):
        assert module.to(device)(x.to(device)).dtype == torch.float32


@every_module
def test_deepcopy_and_pickle(name):
    module, x = randomise(MODULES[name]()), torch.randn(2, 16, 5, 7)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(x), module(x))


def test_large_kernel_attention_is_its_three_convolutions():
    lka, x = randomise(sk.nn.LargeKernelAttention(16)), torch.randn(1, 16, 20, 21)
    torch.testing.assert_close(lka(x), x * lka.conv1(lka.conv_spatial(lka.conv0(x))))


def test_norm_gate_is_its_layers():
    module, x = randomise(sk.nn.NormGate(16, 12, gate="gelu")), torch.randn(1, 16, 4, 5)
    first, second = module.depthwise(module.projection(module.norm(x))).chunk(2, 1)
    torch.testing.assert_close(module(x), F.gelu(first) * second)


def test_scam_is_its_formula():
    scam, left, right = randomise(sk.nn.SCAM(16)), torch.randn(2, 16, 3, 9), torch.randn(2, 16, 3, 9)
    scores = torch.einsum("nchi,nchj->nhij", scam.l_proj1(scam.norm_l(left)), scam.r_proj1(scam.norm_r(right))) / 4
    for_left = torch.einsum("nhij,nchj->nchi", scores.softmax(3), scam.r_proj2(right))
    for_right = torch.einsum("nhij,nchi->nchj", scores.softmax(2), scam.l_proj2(left))
    torch.testing.assert_close(scam(left, right), (left + scam.beta * for_left, right + scam.gamma * for_right))


@cpu_and_gpu
@pytest.mark.parametrize(("training", "compiler"), [(True, "inductor"), (False, "aot_eager")])
def test_compiles_whole_and_once_for_all_sizes(device, training, compiler):
    model = randomise(torch.nn.Sequential(sk.nn.CHIMB(16, pool_box=(6, 8)), sk.nn.CVIM(16), sk.nn.SCAM(16)))
    model.to(device).train(training)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in [(9, 11), (12, 31), (20, 17)]:
            x = torch.randn(2, 16, *size, device=device, requires_grad=True)
            found, expected = compiled(x), model(x)
            torch.testing.assert_close(found, expected)
            leaves = [x, *model.parameters()]
            torch.testing.assert_close(*(torch.autograd.grad(y.square().mean(), leaves) for y in (found, expected)))


def test_a_compiled_graph_holds_the_kernels_and_not_their_reference():
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(sk.nn.LayerNorm2d(4), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    compiled(torch.randn(1, 4, 2, 3))
    assert "stereosr.layer_norm2d" in graphs[0].code


def test_each_view_of_a_cross_view_result_may_be_changed_in_place():
    module, views = randomise(sk.nn.CVIM(8)), torch.randn(2, 1, 8, 3, 9, requires_grad=True)

    def gradient(activate):
        left, right = module(*views)
        return torch.autograd.grad((activate(left) * activate(right)).sum(), views)[0]

    assert torch.equal(gradient(torch.relu_), gradient(torch.relu))


@pytest.mark.parametrize("stride", [0, 6])
def test_window_attention_takes_any_table_stride(stride):
    module = sk.nn.WindowAttention(4, 2, sk.nn.Windows((3, 3), table_stride=stride))
    assert module.state_dict()["relative_position_index"].max() == 4 * stride + 4
    assert module(torch.randn(1, 4, 3, 6)).isfinite().all()


@pytest.mark.parametrize("width", [1, 2, 8, 9])
def test_the_fourier_blocks_real_inverse_gets_a_hermitian_spectrum(width, monkeypatch):
    """For any other, cuFFT's result is undefined. The CPU's `irfft2` is what the published weights were scored with."""
    parts, irfft, spectra = torch.randn(2, 3, 5, width // 2 + 1, 2), torch.fft.irfft, []
    expected = torch.fft.irfft2(torch.view_as_complex(parts), (5, width), norm="ortho")
    monkeypatch.setattr(torch.fft, "irfft", lambda x, *args, **kwargs: spectra.append(x) or irfft(x, *args, **kwargs))
    torch.testing.assert_close(fourier._inverse_rfft2(parts, width), expected)
    (spectrum,) = spectra
    torch.testing.assert_close(torch.fft.rfft(irfft(spectrum, width)), spectrum)
