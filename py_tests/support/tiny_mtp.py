"""An MTP head for a small Qwen 3.5, and its drafts by transformers' layers."""

import copy

import torch
from torch.nn import functional

from opkiln.gguf_file import GgufFile
from py_tests.support.tiny_models import rewritten

_ATTENDING = 1  # the layer whose weights the head's block has


def with_head(path, alone=False, own=()):
    """The path of a copy with a head, or of the head alone, and the head's own tensors."""
    file, generator = GgufFile(path), torch.Generator().manual_seed(0)
    vocabulary, width = file.shape("token_embd.weight")
    recurrent = file.metadata(f"{file.metadata('general.architecture')}.attention.recurrent_layers")
    layers = len(recurrent)
    shapes = {"eh_proj": (width, 2 * width)} | dict.fromkeys(("enorm", "hnorm"), (width,))
    for name in own:
        shapes[name] = (width,) if name.endswith("norm") else (vocabulary, width)
    head = {
        name: torch.randn(shape, generator=generator) * 0.1 + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    tensors = {f"blk.{layers}.nextn.{name}.weight": values for name, values in head.items()}
    for name in file:
        if name.startswith(f"blk.{_ATTENDING}."):
            tensors[f"blk.{layers}.{name.split('.', 2)[2]}"] = file.packed(name)
        if alone and name.startswith("blk."):
            tensors[name] = None
    settings = {
        "block_count": layers + 1,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [*recurrent, False],
    }
    return rewritten(path, None, settings, tensors, name=f"head-{alone}.gguf"), head


def greedy_drafts(model, head, tokens, count):
    """After `tokens`, of which the model has read all but the last."""
    body, epsilon = model.model, model.config.rms_norm_eps
    block, tokens = copy.deepcopy(body.layers[_ATTENDING]), list(tokens)
    states = body(torch.tensor([tokens[:-1]])).last_hidden_state[0]
    states = functional.pad(states, (0, 0, 1, 0))

    def norm(x, name):
        return functional.rms_norm(x, x.shape[-1:], head[name], epsilon)

    for _ in range(count):
        embedded = head.get("embed_tokens", body.embed_tokens.weight)[tokens]
        x = torch.cat([norm(embedded, "enorm"), norm(states, "hnorm")], 1) @ head["eh_proj"].T
        positions = torch.arange(len(tokens)).expand(3, 1, -1)
        last = block(x[None], position_embeddings=body.rotary_emb(x, positions))[0, -1:]
        last = norm(last, "shared_head_norm") if "shared_head_norm" in head else body.norm(last)
        tokens.append(int((last @ head.get("shared_head_head", model.lm_head.weight).T).argmax()))
        states = torch.cat([states, last])
    return tokens[-count:]
