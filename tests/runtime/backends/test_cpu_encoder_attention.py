import pytest
import torch
import torch.nn.functional as F

from tests.support.kernels import BUILDS, native
from tutti_runtime.backends.cpu.cross_attention import PackedKeys


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(("is_int16", "tolerance"), [(False, 1e-5), (True, 5e-3)])
@pytest.mark.parametrize(("keys", "size"), [(1, 8), (33, 72), (700, 64)])
def test_it_matches_torch_and_a_query_does_not_depend_on_the_others(build, is_int16, tolerance, keys, size):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 3, 53, size), torch.randn(2, 2, 3, keys, size)
    k[..., 0], q[..., 0], v[..., 1] = k[..., 0] * 1000, q[..., 0] / 1000, v[..., 1] * 1000  # Outliers.
    counts = torch.arange(1, keys + 1) % 5
    attend = PackedKeys(native(build)._kernels, k, v, is_int16).counted(counts)
    found, expected = attend(q), F.scaled_dot_product_attention(q, k, v, counts.log()[None])
    assert ((found - expected).norm(dim=2) < tolerance * v.abs().amax(2) * 53**0.5 / 4).all()
    assert torch.equal(attend(q[:, :, 7:8]), found[:, :, 7:8])


@pytest.mark.parametrize("size", [2, 64, 128])
def test_the_largest_sums_do_not_overflow(size):
    k, q = torch.ones(1, 1, 1500, size), torch.ones(1, 1, 1, size)
    k[:, :, 1000:] = -1
    found = PackedKeys(native()._kernels, k, k, True)(q * 10)
    torch.testing.assert_close(found, q, atol=1e-3, rtol=0)


@pytest.mark.parametrize("spoiled", range(3))
def test_a_nan_reaches_the_result(spoiled):
    qkv = torch.ones(3, 1, 2, 20, 8)
    qkv[spoiled, 0, 0, 3, 5] = torch.nan
    found = PackedKeys(native()._kernels, qkv[1], qkv[2], True)(qkv[0])
    assert found[0, 0, 3, 5].isnan() and found[0, 1].isfinite().all()


@pytest.mark.parametrize(("count", "keys_on_tiles"), [(2, [40]), (7, [])])
def test_amx_is_not_given_keys_that_would_be_repeated_many_times(monkeypatch, count, keys_on_tiles):
    backend, given = native(), []

    def attend_on_tiles(q, k, v):
        given.append(k.shape[2])
        return F.scaled_dot_product_attention(q, k, v)

    monkeypatch.setattr(backend, "_uses_amx", True)
    monkeypatch.setattr(backend, "_attend_on_tiles", attend_on_tiles)
    (q, k, v), counts = torch.randn(3, 1, 2, 20, 8), torch.tensor([1, 2 * count - 1] * 10)
    expected = F.scaled_dot_product_attention(q, k, v, counts.log()[None])
    torch.testing.assert_close(backend.attend_counted(q, k, v, counts), expected)
    assert given == keys_on_tiles
