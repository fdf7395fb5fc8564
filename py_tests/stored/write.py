"""Writes the files of one format version: python py_tests/stored/write.py FOLDER

Run it with the release that the folder stands for, from that release's checkout. Each file's
results go into expected.pt. The weights are random.
"""

import sys
from pathlib import Path

import peft
import torch
import transformers

import opkiln
from opkiln import hf, llm
from tools.convert import Type, convert


class Step(torch.nn.Module):
    """An operator of each family, and each kind that writes."""

    def __init__(self, path):
        super().__init__()
        self.linear = opkiln.gguf_file.GgufFile(path).linear("blk.0.attn_q")
        self.layers = torch.nn.Sequential(
            opkiln.nn.BatchNorm2d(2), opkiln.nn.ReLU(), opkiln.nn.MaxPool2d(2), opkiln.nn.Softmax(1)
        )

    def forward(self, x, keys, values, m, v):
        slots = torch.arange(2)
        new = self.linear(opkiln.rms_norm(x)).view(2, 4, 8)
        q = opkiln.rope_kv_cache_write(keys, values, new, new, new, slots, slots, torch.ones(4))
        opkiln.kv_cache_write(keys, values, q, new, slots + 2)
        out, _ = opkiln.flash_attention_paged(q[None], keys, values, slots[None, :1], slots[1:] + 3)
        data, types = [self.linear.weight], [self.linear.ggml_type]
        gated = opkiln.gguf_normed_linear(x, x[0], 1e-6, data, types, None, True)
        gated = gated + opkiln.gguf_gated_linear(x, data[0], types[0])
        opkiln.adamw_update(x, opkiln.gelu_forward(x), m, v, 0.1, 0.9, 0.99, 1e-8, 0.1, 1)
        tokens, _ = opkiln.sample_seeded(gated, slots, None, None, slots[1:])
        return self.layers(out), opkiln.matmul(gated, gated.t()), tokens


def main(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 16}
    config = transformers.Qwen2Config(
        num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, **sizes
    )
    dense = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in dense.parameters():
        parameter.normal_(std=0.3)
    path = folder / "model.gguf"
    convert(dense, path, lambda name: Type.Q8_0 if "attn_v" in name else Type.Q4_0)

    step = Step(path).eval().requires_grad_(False)
    inputs = [torch.rand(shape) for shape in [(2, 32), *[(1, 4, 4, 8)] * 2, *[(2, 32)] * 2]]
    written = [tensor.clone() for tensor in inputs]
    expected = {"inputs": inputs, "outputs": step(*written), "written": written}
    torch.jit.script(step).save(folder / "scripted.pt")
    program = torch.export.export(step, tuple(tensor.clone() for tensor in inputs))
    for name, each in (("exported", program), ("decomposed", program.run_decompositions())):
        for node in each.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(each, folder / f"{name}.pt2")

    decoder, tokens = llm.Decoder(path), torch.randint(16, (1, 5))
    zero = torch.zeros(1, dtype=torch.long)
    packed = hf.from_gguf(path)
    states = {"decoder": decoder.state_dict(), "transformers": dict(packed.state_dict())}
    expected |= {
        "tokens": tokens,
        "logits": decoder(tokens, zero, zero[None], decoder.new_caches(1)),
    }
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(packed, lora)
    tuned.peft_config["default"].base_model_name_or_path = None
    tuned.base_model.model.name_or_path = ""
    tuned.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "adapter" / "README.md").unlink()
    expected["tuned"] = tuned(tokens).logits.detach()

    param = torch.ones(8, dtype=torch.float16, requires_grad=True)
    param.grad = torch.linspace(0.5, 1, 8).half()
    optimizer = opkiln.optim.AdamW([param], lr=0.01)
    for _ in range(3):
        optimizer.step()
    torch.save(states | {"optimizer": optimizer.state_dict()}, folder / "states.pt")
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
