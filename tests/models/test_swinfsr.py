import pytest
import torch
import torch.nn.functional as F

import stereosr_kernels as sk
import stereosr_models as sm
from benchmarks.case import randomise
from stereosr_models.networks.swinfsr import reflect_to_multiple
from tests.support.accuracy import assert_close


def small(**options):
    return randomise(sm.build("swinfsr-s", **{"width": 12, "depth": 2, "layers": 2, "heads": 2, **options})).eval()


def exact(model, pair):
    return model.double()(pair.double()).detach()


@pytest.mark.parametrize(
    ("name", "with_rcam", "with_scam"),
    [("swinfsr-s", 9_756_840, 9_172_200), ("swinfsr-b", 14_006_298, 13_129_338), ("swinfsr-l", 26_754_672, 25_000_752)],
)
def test_parameter_counts(name, with_rcam, with_scam):
    with torch.device("meta"):
        models = sm.build(name), sm.build(name, cross_view="scam")
    assert [sum(p.numel() for p in model.parameters()) for model in models] == [with_rcam, with_scam]


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (3, 16), (7, 8), (13, 31)])
@pytest.mark.parametrize("scale", [2, 4])
def test_any_size(size, scale):
    model, pair = small(scale=scale), torch.rand(1, 6, *size)
    result = model(pair)
    assert result.shape == (1, 6, size[0] * scale, size[1] * scale)
    assert_close(result, exact(model, pair), 1e-4)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 1), (7, 9)])
@pytest.mark.parametrize("scale", [1, 2, 4, 8])
def test_the_merged_tail_equals_its_layers(size, scale):
    model = small(scale=scale, depth=1, layers=1, window=(1, 1), dropout=0.0).double()
    pair = torch.rand(2, 6, *size, dtype=torch.float64)
    merged = model(pair)
    model.last_drop.train()
    assert_close(merged, model(pair).detach(), 1e-12)


def test_empty_batch():
    assert small()(torch.rand(0, 6, 3, 4)).shape == (0, 6, 12, 16)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 6e-2), (torch.float16, 8e-3)])
@pytest.mark.parametrize("size", [(1, 1), (7, 17)])
def test_half_precision_at_any_size(dtype, tolerance, size):
    model, pair = small().to(dtype), torch.rand(1, 6, *size).to(dtype)
    whole = model(pair)
    with torch.autocast("cpu", dtype):
        mixed = model.float()(pair.float())
    assert (whole.dtype, mixed.dtype) == (dtype, torch.float32)
    for result in (whole, mixed):
        assert_close(result, exact(model, pair), tolerance)


def test_padding_is_reflection():
    x = torch.rand(1, 3, 7, 16)
    assert torch.equal(reflect_to_multiple(x, (6, 15)), F.pad(x, (0, 14, 0, 5), mode="reflect"))
    assert reflect_to_multiple(torch.arange(3.0).view(1, 1, 1, 3), (1, 8)).flatten().tolist() == [0, 1, 2, 1] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 2},
        {"window": (3, 9), "cross_view": "scam"},
        {"window": (8, 8), "cross_view": "none", "mlp_ratio": 1.5},
        {"window": (4, 4), "textbook": True},
        {"window": (5, 13), "heads": 3},
    ],
    ids=str,
)
def test_load_finds_the_architecture(tmp_path, options):
    saved, pair = small(**options), torch.rand(1, 6, 5, 9)
    torch.save({"state_dict": {f"module.{key}": value for key, value in saved.state_dict().items()}}, tmp_path / "w")
    model = sm.load(tmp_path / "w")
    assert model.architecture == saved.architecture
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in saved.parameters()]
    assert torch.equal(model(pair), saved(pair))


@pytest.mark.parametrize("change", ["no masks", "no buffers", "other masks"])
def test_load_takes_any_masks(tmp_path, change):
    saved, pair = small(), torch.rand(1, 6, 5, 9)
    dropped = {"no masks": ("attn_mask",), "no buffers": ("attn_mask", "_index"), "other masks": ()}[change]
    state = {
        k: v[:4] if k.endswith("attn_mask") else v for k, v in saved.state_dict().items() if not k.endswith(dropped)
    }
    torch.save(state, tmp_path / "w")
    assert torch.equal(sm.load(tmp_path / "w")(pair), saved(pair))


def test_textbook_and_released_weights_do_not_mix(tmp_path):
    with pytest.raises(RuntimeError, match="textbook"):
        small(window=(4, 4)).load_state_dict(small(window=(4, 4), textbook=True).state_dict())
    state = small(textbook=True).state_dict()
    del state["textbook"]
    torch.save(state, tmp_path / "w")
    with pytest.raises(sm.CheckpointError, match="another window or bias index"):
        sm.load(tmp_path / "w")


def test_textbook_centring_makes_rcam_treat_the_views_alike():
    left, right = torch.randn(2, 1, 8, 3, 9)
    for textbook in (True, False):
        rcam, mirror = randomise(sk.nn.RCAM(8, textbook)), sk.nn.RCAM(8, textbook)
        pairs = {"l_": "r_", "_l": "_r", "beta": "gamma"}
        pairs |= {second: first for first, second in pairs.items()}
        swapped = {
            next((key.replace(a, b) for a, b in pairs.items() if a in key), key): value
            for key, value in rcam.state_dict().items()
        }
        mirror.load_state_dict(swapped)
        assert torch.allclose(rcam(left, right)[0], mirror(right, left)[1], atol=1e-5) == textbook


def test_stochastic_depth_drops_each_branch_of_each_image():
    layer = randomise(sk.nn.SwinLayer(8, 2, (2, 2), stochastic_depth=0.5))
    x = torch.randn(1, 8, 2, 2).expand(400, -1, -1, -1)
    outcomes, counts = layer(x).flatten(1).sum(1).round(decimals=3).unique(return_counts=True)
    assert len(outcomes) == 4
    assert counts.min() > 70
    rates = [m.stochastic_depth for m in small().modules() if isinstance(m, sk.nn.SwinLayer)]
    assert rates == pytest.approx([0, 0.2 / 3, 0.4 / 3, 0.2])


def test_dropout_acts_only_in_training():
    model, pair = small(stochastic_depth=0.0, dropout=0.5), torch.rand(1, 6, 3, 4)
    assert torch.equal(model(pair), model(pair))
    assert not torch.equal(model.train()(pair), model(pair))


def test_compiles_whole_and_once_for_all_sizes():
    model = small(depth=1)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True), torch.no_grad():
        for size in [(13, 31), (20, 50)]:
            pair = torch.rand(1, 6, *size)
            torch.testing.assert_close(compiled(pair), model(pair))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 3}, "power of two"),
        ({"window": (15, 6)}, "no taller"),
        ({"heads": 5}, "5 heads"),
        ({"window": 8}, "window must"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options)
