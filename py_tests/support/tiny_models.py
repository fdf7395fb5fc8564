"""Small random models of transformers, with the GGUF files that hold the very same weights."""

import gguf
import torch
import transformers

from opkiln.gguf_file import GgufFile
from opkiln.llm.decoder import PAGE_SIZE, Batch
from py_tests.support.real_vocabularies import add_tokenizer
from tools.convert import Type, convert, finish

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
KINDS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-3.1": ("llama", {"rope_parameters": LLAMA_3_ROPE}),
    "llama-biased": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0},
        },
    ),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"head_dim": 64, "tie_word_embeddings": True}),
}


def mixed_types(name):
    """In layer 0 only V differs. In layer 1, Q, K, V, gate and up all do."""
    odd = {
        "blk.0.attn_v": Type.Q8_0,
        "blk.1.attn_k": Type.Q4_1,
        "blk.1.attn_v": Type.F16,
        "blk.1.ffn_up": Type.Q4_0,
    }
    return odd.get(name.removesuffix(".weight"), Type.Q5_0)


def tiny_model(kind, path):
    model_type, options = KINDS[kind]
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=300,
        hidden_size=128,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=100,
        **options,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(mean="norm" in name, std=0.1)
    convert(model, path, mixed_types)

    # Rows are quantized one by one, so their order in the file does not matter here.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[model_type.upper()], 2)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            type = mixed_types(names.get_name(name, try_suffixes=(".weight",)))
            blocks = gguf.quants.quantize(parameter.numpy(), type)
            parameter.copy_(torch.from_numpy(gguf.quants.dequantize(blocks, type)))
    return model


def with_tokenizer(source, path, header, template=None):
    """A copy of a model's file, with these `tokenizer.ggml.*` keys."""
    file = GgufFile(source)
    name = file.metadata("general.architecture")
    writer = gguf.GGUFWriter(path, name)
    for key in file.metadata_keys():
        if key.startswith(f"{name}."):
            value = file.metadata(key)
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    add_tokenizer(writer, header, template)
    for tensor in file:
        data, type = file.packed(tensor)
        writer.add_tensor(tensor, data.numpy(), raw_dtype=Type(type))
    finish(writer)
    return path


def all_logits(decoder, tokens):
    """[batch, length, vocabulary], from one pass."""
    (batch, length), device = tokens.shape, decoder.device
    pages = -(-length // PAGE_SIZE)
    table = torch.arange(batch * pages, device=device).view(batch, pages)
    positions = torch.arange(length, device=device).expand(batch, length)
    places = Batch(positions, table[:, :1] * PAGE_SIZE + positions, table, positions[:, -1] + 1)
    states = decoder.states(tokens.to(device), places, decoder.new_caches(batch * pages))
    return decoder.head(states).float().cpu()


def small_network(nn):
    return torch.nn.Sequential(
        nn.BatchNorm2d(4),
        nn.GELU(),
        nn.MaxPool2d(3, 2, 1),
        torch.nn.Flatten(),
        nn.Linear(64, 33),
        nn.BatchNorm1d(33),
        nn.Sigmoid(),
        nn.Linear(33, 5),
        nn.Softmax(1),
    )
