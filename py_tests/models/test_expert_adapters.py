"""LoRAs on experts, routers and shared experts' gates, in the engine and for llama.cpp."""

import pytest
import torch

from opkiln import hf, llm
from opkiln.gguf_file import GgufError, GgufFile
from py_tests.support.stand_ins import stand_in
from py_tests.support.tiny_models import assert_scores_match, prompts, tuned
from py_tests.support.tiny_moe import tiny_moe

peft = pytest.importorskip("peft", "0.19.1")
pytestmark = [pytest.mark.whole_program, pytest.mark.filterwarnings("ignore::UserWarning")]

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
GEMMA = pytest.param("gemma4-moe", [], marks=pytest.mark.xdist_group("stand_ins"))


def scored(decoder, adapters):
    requests = [
        llm.Request(prompt, 8, seed=0, stop=(), logprobs=0, adapter=adapter)
        for prompt, adapter in zip(prompts(*[21] * len(adapters)), adapters, strict=True)
    ]
    return llm.Engine(decoder).run(requests)


@pytest.mark.parametrize(
    ("kind", "router"),
    [
        ("llama", None),
        ("qwen3moe", None),
        ("qwen35moe", ["gate.weight"]),
        ("gpt-oss", ["router.weight"]),
        GEMMA,
    ],
)
def test_each_form_gives_pefts_scores(kind, router, path, tmp_path, device):
    """For the first two, "all-linear" has the experts and the router already."""
    dense, path = stand_in(kind) if kind == "gemma4-moe" else (tiny_moe(kind, path), path)
    options = {} if router is None else {"target_parameters": EXPERTS + router}
    alphas = {"down_proj": 3, r"gate\.weight": 20}
    model = tuned(dense, tmp_path / "peft", alpha_pattern=alphas, **options)
    llm.convert_adapter(path, tmp_path / "peft", converted := tmp_path / "adapter.gguf")
    names = {name.rpartition(".")[0] for name in GgufFile(converted)}
    assert {"blk.0.ffn_gate_inp.weight", "blk.0.ffn_down_exps.weight"} < names < {*GgufFile(path)}
    decoder = llm.Decoder(path, device, torch.float32)
    for source in (tmp_path / "peft", converted, model):
        assert_scores_match(model, scored(decoder, [llm.Adapter(decoder, source)]))


def test_adapters_of_each_kind_share_a_step(path, device):
    dense = tiny_moe("qwen35moe", path)
    models = [
        tuned(dense, target_modules=[], target_parameters=EXPERTS[:1], r=17, use_rslora=True),
        tuned(dense, seed=1, target_modules=[], target_parameters=EXPERTS[1:]),
        tuned(dense, seed=2, target_modules=["shared_expert_gate"]),
    ]
    decoder = llm.Decoder(path, device, torch.float32)
    results = scored(decoder, [None, *(llm.Adapter(decoder, each) for each in models)])
    for model, result in zip([dense, *models], results, strict=True):
        assert_scores_match(model, [result])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_16_bits_an_adapter_adds_little_error(dtype, path, device):
    """Rounding cannot change a choice of every expert. At this width a GPU's GEMV runs."""
    tiny_moe("qwen3moe", path, hidden_size=256, num_experts_per_tok=8)
    model, (prompt,) = tuned(hf.from_gguf(path)), prompts(40)

    def scores(dtype, source):
        decoder = llm.Decoder(path, device, dtype)
        adapter = source and llm.Adapter(decoder, source)
        request = llm.Request(prompt, 0, prompt_logprobs=True, adapter=adapter)
        runs = [llm.Engine(decoder, chunk=chunk).run([request])[0] for chunk in (3, 40)]
        return torch.tensor([each.prompt_logprobs for each in runs])

    base, expected = (scores(torch.float32, source) for source in (None, model))
    error = (scores(dtype, model) - expected).norm()
    assert error < 3 * (scores(dtype, None) - base).norm()
    assert error < 0.1 * (expected - base).norm()


def test_factors_that_may_be_transposed_or_do_not_fit(path):
    model = tuned(tiny_moe("qwen3moe", path))
    tensors, config = peft.get_peft_model_state_dict(model), model.peft_config["default"].to_dict()
    with pytest.raises(GgufError, match=r"is from PEFT 0\.18\.1, whose factors of experts may be"):
        llm.Adapter(llm.Decoder(path), tensors, config | {"peft_version": "0.18.1"})
    tiny_moe("qwen3moe", other := path.with_name("other.gguf"), moe_intermediate_size=32)
    with pytest.raises(GgufError, match=r"mlp\.experts' has .* which fit no experts of this model"):
        llm.Adapter(llm.Decoder(other), model)
