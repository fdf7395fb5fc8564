"""Small random models of transformers, with the GGUF files that hold the very same weights."""

import copy

import gguf
import torch
import transformers

from opkiln.gguf_file import GgufFile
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
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 25,
    "beta_fast": 2.0,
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
    "llama-head-100": ("llama", {"head_dim": 100, "num_attention_heads": 8}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3-head-20": ("qwen3", {"head_dim": 20, "num_attention_heads": 8}),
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


def tiny_model(kind, path, type_of=mixed_types, **changes):
    model_type, options = KINDS[kind]
    sizes = {
        "vocab_size": 300,
        "hidden_size": 128,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 100,
    }
    config = transformers.AutoConfig.for_model(model_type, **sizes | options | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(mean="norm" in name, std=0.1)
    convert(model, path, type_of)

    # Rows are quantized one by one, so their order in the file does not matter here.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[model_type.upper()], 2)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            type = type_of(names.get_name(name, try_suffixes=(".weight",)))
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
            kind = gguf.GGUFValueType.get_type(value)  # llama.cpp wants its counts unsigned.
            writer.add_key_value(key, value, kind.UINT32 if kind == kind.INT32 else kind)
    add_tokenizer(writer, header, template)
    for tensor in file:
        data, type = file.packed(tensor)
        writer.add_tensor(tensor, data.numpy(), raw_dtype=Type(type))
    finish(writer)
    return path


def rewritten(path, architecture=None, settings=(), tensors=(), keys=(), name="changed.gguf"):
    """A copy of a model's file with changes. None takes an entry out.

    `settings` are the architecture's keys. A new tensor is float32 values, or bytes and their type.
    """
    file, target = GgufFile(path), path.with_name(name)
    own = file.metadata("general.architecture")
    writer = gguf.GGUFWriter(target, architecture or own)
    header = {key: file.metadata(key) for key in file.metadata_keys() if key.startswith(f"{own}.")}
    header |= {f"{own}.{key}": value for key, value in dict(settings).items()} | dict(keys)
    for key, value in header.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor, value in ({name: file.packed(name) for name in file} | dict(tensors)).items():
        if value is not None:
            data, type = value if isinstance(value, tuple) else (value.view(torch.uint8), Type.F32)
            writer.add_tensor(tensor, data.numpy(), raw_dtype=Type(type))
    finish(writer)
    return target


def all_logits(decoder, tokens):
    """[batch, length, vocabulary], from one pass in which each token is a row of its own."""
    (batch, length), device = tokens.shape, decoder.device
    pages = -(-length // 16)
    table = torch.arange(batch * pages, device=device).view(batch, pages)
    starts = torch.arange(length, device=device).repeat(batch)
    inputs = tokens.to(device).view(-1, 1), starts, table.repeat_interleave(length, 0)
    logits = decoder(*inputs, decoder.new_caches(batch * pages))
    return logits.view(batch, length, -1).float().cpu()


def logits_in_pieces(decoder, tokens, ends, call=None):
    """Those after each of `ends` tokens."""
    device, batch = decoder.device, len(tokens)
    table = torch.arange(batch * 8, device=device).view(batch, 8)
    caches = [cache.fill_(torch.nan) for cache in decoder.new_caches(batch * 8, batch + 1)]
    logits = []
    for first, end in zip([0, *ends], ends, strict=False):
        starts = torch.full((batch,), first, device=device)
        logits.append(
            (decoder if call is None else call)(
                tokens[:, first:end].to(device), starts, table, caches
            )
        )
    return torch.stack(logits, 1).float().cpu()


def assert_scores_match(model, results):
    """Each reply's log-probabilities against one pass of transformers over all its tokens."""
    for result in results:
        assert result.error is None
        tokens, first = torch.tensor([*result.prompt, *result.tokens]), len(result.prompt)
        scores = model(tokens[None, :-1]).logits[0].log_softmax(1).gather(1, tokens[1:, None])
        ours = torch.tensor(result.logprobs)
        torch.testing.assert_close(ours, scores[first - 1 :, 0], rtol=0, atol=5e-4)


def prompts(*lengths):
    return [torch.randint(300, (length,)).tolist() for length in lengths]


def tuned(model, folder=None, seed=0, **options):
    """A PEFT copy of a model with random factors, which is also saved if there is a folder."""
    import peft

    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    result = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options))
    for name, parameter in result.named_parameters():
        if "lora_" in name:
            parameter.detach().normal_(std=0.1)
    if folder:
        result.save_pretrained(folder)
    return result.eval().requires_grad_(False)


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
