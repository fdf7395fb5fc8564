"""What `hf.from_gguf` fuses: the loss, LoRA, RoPE and the delta rule's segments."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import peft
import pytest
import torch
import transformers

from opkiln import hf
from opkiln.hf import delta_net
from py_tests.support import stand_ins
from py_tests.support.tiny_models import tiny_model, tuned
from py_tests.support.tiny_qwen35 import tiny_qwen35

pytestmark = pytest.mark.whole_program


@pytest.fixture
def models(tmp_path, device):
    dense = tiny_model("qwen2", tmp_path / "model.gguf").to(device)
    return hf.from_gguf(tmp_path / "model.gguf", device, torch.float32), dense


@pytest.fixture
def tokens(device):
    return torch.randint(300, (2, 30), device=device)


def trainable(base, **options):
    model = tuned(base, **options).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    return model


def gradients(model, loss):
    named = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return loss, dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


def assert_alike(models, compute, **options):
    results = []
    for base in models:
        model = trainable(base, **options)
        results.append(gradients(model, compute(model)))
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-5)


def operators_of(call):
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    return [(event.name, event.input_shapes) for event in profile.events()]


def count(operators, name):
    return sum(each == name for each, _ in operators)


def test_a_step_runs_our_operators_and_makes_no_logits(models, tokens):
    model = trainable(models[0])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layers = model.config.num_hidden_layers

    def step():
        model(input_ids=tokens, labels=tokens).logits.float()  # as accelerate does
        model(input_ids=tokens, labels=tokens).loss.backward()

    operators = operators_of(step)
    assert count(operators, "opkiln::gguf_cross_entropy") == 2
    assert count(operators, "opkiln::_gguf_lora_linear") == 3 * 7 * layers
    assert count(operators, "aten::neg") == 2 * layers  # RoPE's backward, and no rotate_half
    assert count(operators, "aten::silu") == 0
    # A checkpoint does not compute its last product again, and nothing computes the head's.
    weights = [shapes[1] for name, shapes in operators if name == "opkiln::gguf_linear"]
    assert list(model.lm_head.weight.blocks.shape) not in weights
    down = model.base_model.model.model.layers[0].mlp.down_proj.weight
    assert weights.count(list(down.blocks.shape)) == 2 * layers
    assert len(weights) == (3 * 7 - 1) * layers


LOSSES = {
    "masked": lambda model, ids: model(input_ids=ids, labels=ids.masked_fill(ids < 99, -100)).loss,
    "summed": lambda model, ids: model(input_ids=ids, labels=ids, num_items_in_batch=7).loss,
    "shifted": lambda model, ids: model(input_ids=ids, labels=ids, shift_labels=ids.flip(1)).loss,
    "tuple": lambda model, ids: sum(
        each.mean() for each in model(input_ids=ids, labels=ids, return_dict=False)[:2]
    ),
    "padded": lambda model, ids: (
        model(
            input_ids=ids,
            labels=ids,
            attention_mask=ids > 30,
            position_ids=(ids > 30).cumsum(1) * 3,
        ).loss
    ),
    "logits alone": lambda model, ids: model(input_ids=ids, labels=ids).logits.square().mean(),
    "logits cast": lambda model, ids: model(input_ids=ids, labels=ids).logits.double().std(),
    "logits written": lambda model, ids: (
        (logits := model(input_ids=ids, labels=ids).logits)[:, 3:].mul_(3).sum() * 0 + logits.std()
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_its_logits_are_the_dense_models(name, models, tokens):
    assert_alike(models, lambda model: LOSSES[name](model, tokens))


def test_a_batch_with_no_label_leaves_no_nan_in_the_gradient(models, tokens):
    model = trainable(models[0])
    loss, found = gradients(model, model(input_ids=tokens, labels=tokens * 0 - 100).loss)
    assert loss.isnan()
    assert not any(each.any() for each in found.values())


@pytest.mark.xdist_group("stand_ins")
def test_deferred_logits_have_gemmas_soft_cap():
    (dense, path), tokens = stand_ins.stand_in("gemma4"), torch.randint(300, (2, 30))
    packed = hf.from_gguf(path)
    assert packed.config.final_logit_softcapping
    assert_alike((packed, dense), lambda model: LOSSES["logits alone"](model, tokens), lora_alpha=1)


@torch.no_grad()
def test_deferred_logits_are_read_like_any_tensor(models, tokens):
    def stored(logits):
        torch.save(logits, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    expected = models[0](tokens).logits
    for read in (
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.from_numpy(logits.cpu().numpy()),
        lambda logits: torch.cat([logits])[..., :],
        copy.deepcopy,
        stored,
    ):
        ours = read(models[0](tokens, labels=tokens).logits)
        assert type(ours) is torch.Tensor
        torch.testing.assert_close(ours.cpu(), expected.cpu())
    logits = models[0](tokens, labels=tokens).logits
    assert repr(logits) == repr(expected)
    assert logits.data_ptr() == logits[0].data_ptr() != 0


def test_a_loss_function_of_the_users_is_given_logits(models, tokens):
    for model in models:
        model.loss_function = lambda logits, labels, **_: logits.gather(2, labels[..., None]).mean()
    torch.testing.assert_close(*(model(tokens, labels=tokens).loss for model in models))


def test_the_model_keeps_its_signature_and_can_be_pickled(models, tokens):
    packed, dense = models
    assert inspect.signature(packed.forward) == inspect.signature(dense.forward)
    model = trainable(packed)
    expected = model(input_ids=tokens, labels=tokens).loss
    again = pickle.loads(pickle.dumps(model.base_model.model))
    model.base_model.model.lm_head.weight.blocks.zero_()
    assert again(tokens, labels=tokens).loss == expected


def test_a_tuned_model_is_freed(models, tokens):
    model = trainable(models[0])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model(input_ids=tokens, labels=tokens).loss.backward()
    weights = [weakref.ref(weight) for weight in model.parameters()]
    del model
    gc.collect()
    assert not any(weight() is not None for weight in weights)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"lora_dropout": 0.3}, {"use_rslora": True}, {"bias": "all"}, {"lora_bias": True}],
    ids=str,
)
def test_loras_options_under_a_checkpoint(options, reentrant, models, tokens):
    def loss(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad |= "bias" in options and name.endswith("bias")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        torch.manual_seed(1)
        result = model(input_ids=tokens, labels=tokens).loss
        result.backward()
        return result, {n: p.grad for n, p in model.named_parameters() if p.requires_grad}

    ours, theirs = (
        loss(trainable(base, target_modules=["q_proj", "v_proj"], **options)) for base in models
    )
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=2e-5)


def test_a_fused_layer_follows_pefts_switches(models, tokens):
    def logits_in_each_state(base):
        model, results = trainable(base), []

        def note():
            results.append(model(tokens).logits)

        note()
        with model.disable_adapter():
            note()
        torch.manual_seed(2)
        model.add_adapter(
            "other", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        )
        for names in ("other", ["default", "other"], "default"):
            model.base_model.set_adapter(names)
            note()
        results.append(model.eval()(tokens, adapter_names=["other", "__base__"]).logits)
        layer = model.base_model.model.model.layers[0].mlp
        layer.up_proj.lora_A["default"].register_forward_hook(lambda _, x, y: 2 * y)
        layer.act_fn.register_forward_hook(lambda _, x, y: 2 * y)
        note()
        model.merge_adapter()
        note()
        return results

    torch.testing.assert_close(*map(logits_in_each_state, models), rtol=0, atol=5e-4)


def test_a_step_under_autocast_is_as_near_float32_as_the_dense_models(models, tokens, device):
    def flat(base, dtype):
        model = trainable(copy.deepcopy(base).to(dtype))
        with torch.autocast(device, torch.bfloat16, enabled=dtype != torch.float32):
            loss = model(input_ids=tokens, labels=tokens).loss
        return torch.cat([each.flatten() for each in gradients(model, loss)[1].values()])

    exact = flat(models[1], torch.float32)
    ours, theirs = ((flat(base, torch.bfloat16) - exact).norm() for base in models)
    assert ours < 1.5 * theirs


def test_the_delta_rule_in_segments(tmp_path, device):
    dense = tiny_qwen35(tmp_path / "model.gguf").to(device)
    models = hf.from_gguf(tmp_path / "model.gguf", device, torch.float32), dense
    tokens = torch.randint(300, (2, delta_net.SEGMENT_TOKENS + 70), device=device)
    assert_alike(models, lambda model: model(input_ids=tokens, labels=tokens).loss, lora_alpha=1)

    def saved_bytes(base):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes), lambda _: None
        ):
            mixer = base.model.layers[0].linear_attn
            mixer(torch.randn(1, 300, base.config.hidden_size, device=device, requires_grad=True))
        return sum(sizes)

    assert saved_bytes(models[0]) < saved_bytes(dense) / 2


def test_generate_compiles_a_step_with_plain_weights(models, tokens):
    inputs = []

    def backend(graph, examples):
        inputs.append([type(each) for each in examples])
        return graph

    config = transformers.CompileConfig(backend=backend, mode=None)
    config._compile_all_devices, config.to_dict = True, lambda: {"backend": backend}
    (packed, dense), options = models, {"max_new_tokens": 5, "eos_token_id": None}
    for _ in range(2):
        ours = packed.generate(
            tokens, cache_implementation="static", compile_config=config, **options
        )
        assert torch.equal(ours, dense.generate(tokens, **options))
        for model in models:
            model.model.layers[0].mlp.down_proj.weight.mul_(-5)
    # The embedding, and then a step for the layer that has become dense.
    assert [kinds.count(hf.GgufTensor) for kinds in inputs] == [1, 1]
    assert type(packed.lm_head) is torch.nn.Linear


def check_compiled_attention(packed, dense, tokens):
    """A row is padded on the left, and another has a hole."""
    mask, calls = torch.ones_like(tokens), []
    mask[0, :7] = mask[1, 25:28] = 0

    def backend(graph, _examples):
        calls.append(graph.code.count("opkiln.flash_attention_paged"))
        return graph

    config = transformers.CompileConfig(backend=backend, mode=None)
    config._compile_all_devices, config.to_dict = True, lambda: {"backend": backend}
    options = {"attention_mask": mask, "max_new_tokens": 4, "eos_token_id": None}
    options |= {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    ours = packed.generate(tokens, cache_implementation="static", compile_config=config, **options)
    expected = dense.generate(tokens, **options)
    torch.testing.assert_close(ours.logits, expected.logits, rtol=0, atol=5e-4)
    assert sum(calls) >= dense.config.num_hidden_layers
    assert packed.config._attn_implementation == "sdpa"


def test_the_compiled_step_attends_to_what_the_mask_allows(models, tokens):
    check_compiled_attention(*models, tokens)


@pytest.mark.xdist_group("stand_ins")
@pytest.mark.parametrize("kind", ["gemma3", "gemma4-moe"])
def test_the_compiled_step_past_a_window(kind):
    dense, path = stand_ins.stand_in(kind)
    check_compiled_attention(hf.from_gguf(path), dense, torch.randint(300, (2, 30)))
