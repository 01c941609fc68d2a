"""Under `invariant`, a model's outputs for one sequence have the same bits alone and in any batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import ulpine as up
import ulpine.torch

WIDTH, HEADS, VOCABULARY = 72, 4, 301


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.norm, self.rms = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.attention, self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 202), nn.Linear(101, WIDTH)

    def forward(self, tokens):
        x = self.embedding(tokens)
        query, key, value = self.attention(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        gate, hidden = self.up(self.rms(x)).chunk(2, -1)
        x = x + self.down(functional.silu(gate) * functional.gelu(hidden))
        return self.head(x - x.mean(-1, keepdim=True)).log_softmax(-1)


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 100, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, VOCABULARY))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [Decoder, encoder])
def test_logits_do_not_depend_on_the_batch(make, mode, device):
    model, tokens = make().to(device).eval(), torch.randint(VOCABULARY, (33, 19), device=device)
    with mode():
        expected = model(tokens)
        with ulpine.torch.enabled(devices=[device]), up.policy(determinism="invariant"):
            whole, part, alone = model(tokens), model(tokens[3:8]), model(tokens[5:6])
    torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(whole[5], alone[0]) and torch.equal(part[2], alone[0])


def test_gradients_are_pytorchs(device):
    model, tokens = Decoder().to(device), torch.randint(VOCABULARY, (3, 19), device=device)

    def gradients():
        return torch.autograd.grad(model(tokens)[..., 0].sum(), list(model.parameters()))

    expected = gradients()
    with ulpine.torch.enabled(devices=[device]), up.policy(determinism="invariant"):
        torch.testing.assert_close(gradients(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("operator", "call"),
    [
        ("sum.dim_IntList", lambda x: x.sum()),
        ("sum.dim_IntList", lambda x: x.sum((0, -1), keepdim=True, dtype=torch.float64)),
        ("mean.dim", lambda x: x.mean(1)),
        ("linalg_vector_norm", lambda x: x.norm(dim=-1)),
        ("cumsum", lambda x: x.cumsum(1)),
        ("_softmax", lambda x: x.softmax(0)),
        ("_log_softmax", lambda x: x.log_softmax(-1, dtype=torch.float32)),
        ("native_layer_norm", lambda x: torch.native_layer_norm(x, (6, 7), x[0], None, 1e-5)),
        ("scaled_dot_product_attention", lambda x: functional.scaled_dot_product_attention(x, x, x, x[0, :, :6] > -1)),
    ],
)
def test_each_route_runs_only_under_invariant(operator, call, dtype, device, switch):
    x = torch.randn(5, 6, 7, device=device, dtype=dtype)
    expected = call(x)
    assert not ulpine.torch.stats().ulpine[operator]
    with up.policy(determinism="invariant"):
        found = call(x)
    assert ulpine.torch.stats().ulpine[operator] == 1
    tolerance = 3e-2 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_pytorch_reports_its_own_errors(device, switch):
    with up.policy(determinism="invariant"), pytest.raises(IndexError, match="Dimension out of range"):
        torch.ones(3, device=device).sum(2)


@pytest.mark.parametrize("function", [torch.nn.functional.gelu, torch.nn.functional.silu])
def test_activations_keep_the_layout_of_their_input(function, device, switch):
    x = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    with up.policy(determinism="invariant"):
        result = function(x)
        assert result.stride() == x.stride() and torch.equal(result, function(x.contiguous()))
    assert sum(ulpine.torch.stats().ulpine.values()) == 2
