"""A packed weight beside the dense one that it stands for."""

import copy
import io

import pytest
import torch

from opkiln import hf
from py_tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.whole_program


@pytest.fixture
def models(tmp_path, device):
    dense = tiny_model("llama", tmp_path / "model.gguf").to(device)
    return hf.from_gguf(tmp_path / "model.gguf", device, torch.float32), dense


@pytest.fixture
def layers(models):
    return [model.model.layers[0].self_attn.q_proj for model in models]


def is_packed(tensor):
    return isinstance(tensor, hf.GgufTensor)


READS = {
    "clone": lambda w: w.clone(),
    "product": lambda w: w[:5] @ w.T,
    "rows": lambda w: w[3:40:2].double() + 0,
    "columns": lambda w: w.data[:, 3:9].sum(0),
    "picked": lambda w: w[torch.tensor([5, 1])],
    "pieces": lambda w: torch.cat([*w.chunk(3)[::-1], *w.chunk(2, 1)[1].reshape(-1, 128).split(9)]),
    "norm": lambda w: torch.linalg.norm(w.detach(), dim=1),
    "integers": lambda w: w.long(),
    "numpy": lambda w: torch.tensor(w.cpu().numpy()) + torch.tensor(w.t().tolist()),
    "element": lambda w: torch.tensor(w[2, 3].item()),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_read_sees_the_values_and_unpacks_nothing(read, mode, layers):
    with mode():
        ours, theirs = (READS[read](layer.weight) for layer in layers)
    assert type(ours) is torch.Tensor
    torch.testing.assert_close(ours, theirs)
    assert is_packed(layers[0].weight)


def add_to_data(weight):
    weight.data += 1


def assign_rows(weight):
    weight.data[2:4] = 5


WRITES = {
    "data": add_to_data,
    "rows": assign_rows,
    "in place": lambda w: w.mul_(3),
    "copy": lambda w: w.data.copy_(w * 2),
    "detached": lambda w: w.detach().detach().neg_(),
    "init": torch.nn.init.ones_,
    "keyword": lambda w: torch.nn.init.constant_(w, 2),
    "out": lambda w: torch.add(w, 1, out=w),
    "assigned": lambda w: setattr(w, "data", w.data * 4),
    "gradient": lambda w: w.requires_grad_(),
    "flag": lambda w: setattr(w, "requires_grad", True),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_makes_the_same_object_dense(write, layers):
    weight, x = layers[0].weight, torch.randn(3, 128, device=layers[0].weight.device)
    for layer in layers:
        WRITES[write](layer.weight)
    assert layers[0].weight is weight
    assert type(weight) is torch.nn.Parameter
    assert weight.requires_grad == layers[1].weight.requires_grad
    torch.testing.assert_close(*(layer(x) for layer in layers))


@pytest.mark.parametrize("view", [lambda w: w.data[:4], lambda w: w.t(), lambda w: w.view(-1)[2:]])
def test_a_write_through_a_view_is_refused_and_not_lost(view, layers):
    with pytest.raises(RuntimeError, match="opkiln: a packed weight cannot be written through"):
        view(layers[0].weight).zero_()
    view(layers[0].weight.unpack_()).zero_()
    view(layers[1].weight).zero_()
    assert torch.equal(*(layer.weight for layer in layers))


def test_casts_copies_and_pickles_stay_packed(models, device):
    (packed, dense), tokens = models, torch.randint(300, (2, 9), device=device)
    torch.save(packed, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    moved = copy.deepcopy(packed).cpu().bfloat16().to(device)
    for model in (loaded, moved, packed.to(device).float()):
        assert all(is_packed(weight) for weight in model.parameters() if weight.dim() == 2)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        logits = model(tokens).logits
        assert logits.dtype == model.dtype == model.lm_head.weight.dtype
        assert (logits - dense(tokens).logits).abs().max() < 100 * torch.finfo(model.dtype).eps


def test_dequantize_gives_the_dense_model(models):
    packed, dense = models
    torch.testing.assert_close(packed.dequantize().state_dict(), dense.state_dict())


def test_a_state_dict_of_other_types_is_refused(models):
    state = models[0].state_dict()
    state["lm_head.weight_type"] += 1
    with pytest.raises(RuntimeError, match=r"lm_head.weight is of ggml type \[7\]"):
        models[0].load_state_dict(state)


def test_the_model_compiles_and_can_then_be_changed(models, device):
    (packed, dense), tokens = models, torch.randint(300, (2, 9), device=device)
    compiled = torch.compile(packed, fullgraph=True)
    torch.testing.assert_close(compiled(tokens).logits, dense(tokens).logits, rtol=0, atol=1e-4)
    for model in models:
        model.double().float().model.layers[0].mlp.up_proj.weight.data += 0.1
    torch.testing.assert_close(compiled(tokens).logits, dense(tokens).logits, rtol=0, atol=1e-4)
