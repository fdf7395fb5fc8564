"""The sampler beside torch's usual recipes and FlashInfer."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks import flashinfer_peer
from benchmarks.case import Case, copies_for, name_of
from py_tests.support.real_logits import real_logits

VOCABULARY = 128256
BATCHES = (1, 16, 64, 256)
# FlashInfer 0.6.18 on an H100 80GB HBM3 with torch 2.11, by the same method, for those batches.
FLASHINFER = {
    ("top_p", "Zipf"): (31, 59, 66, 122),
    ("top_p", "flat"): (30, 58, 71, 116),
    ("top_k", "Zipf"): (43, 80, 94, 168),
    ("top_k", "flat"): (104, 197, 212, 377),
}


def zipf_logits(rows: int, vocabulary: int, device: str) -> Tensor:
    return -1.3 * (torch.rand(rows, vocabulary, device=device).argsort(dim=1) + 1.0).log()


def flat_logits(rows: int, vocabulary: int, device: str) -> Tensor:
    return 2 * torch.randn(rows, vocabulary, device=device)


def equal_logits(rows: int, vocabulary: int, device: str) -> Tensor:
    return torch.zeros(rows, vocabulary, device=device)


def gpt2_logits(rows: int, vocabulary: int, device: str) -> Tensor:
    saved = real_logits().to(device)
    return saved[torch.arange(rows) % len(saved), :vocabulary]


def torch_recipe(
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
) -> Tensor:
    """Sorts the row, masks it and draws by an exponential race, as torch.multinomial does."""
    if logits is not None:
        probs = (logits.float() if temperature is None else logits / temperature).softmax(dim=1)
    assert probs is not None
    if top_k is None and top_p is None:
        return (probs / torch.empty_like(probs).exponential_()).argmax(dim=1)
    probs, order = probs.sort(dim=1, descending=True)
    if top_k is not None:
        probs = probs * (torch.arange(probs.shape[1], device=probs.device) < top_k[:, None])
    if top_p is not None:
        through = probs.cumsum(dim=1)
        probs = probs * (through - probs < top_p[:, None] * through[:, -1:])
    return order.gather(1, torch_recipe(probs)[:, None])


def cases(device: str) -> Iterator[Case]:
    def batches(
        table: str,
        name: str,
        operator: str,
        make: Callable[[int, int, str], Tensor],
        settings: dict[str, float | int | None],
        vocabulary: int = VOCABULARY,
        dtype: torch.dtype = torch.float32,
        stated: tuple[int, ...] = (),
    ) -> Iterator[Case]:
        sizes = BATCHES if device == "cuda" else BATCHES[:2]
        row_bytes = vocabulary * dtype.itemsize
        copies = [copies_for(batch * row_bytes) if device == "cuda" else 1 for batch in sizes]
        rows = make(max(map(int.__mul__, sizes, copies)), vocabulary, device).to(dtype)
        key, rows = ("logits", rows) if operator == "sample" else ("probs", rows.softmax(dim=1))
        for index, batch in enumerate(sizes):
            tensors = {
                # None stands for a different k in each row.
                setting: torch.linspace(1000, 1, batch, device=device).long()
                if value is None
                else torch.tensor([value], device=device)
                for setting, value in settings.items()
            }
            inputs = [{key: part, **tensors} for part in rows.split(batch)[: copies[index]]]
            quoted = {"FlashInfer": float(stated[index])} if stated and device == "cuda" else {}
            label = f"{name}, batch {batch}"
            peers: dict[str, Callable[..., object]] = {"torch": torch_recipe}
            if quoted:
                peers |= flashinfer_peer.sampler(operator)
            yield Case(table, label, operator, inputs, peers, batch * row_bytes, stated=quoted)

    shapes = {"Zipf": zipf_logits, "flat": flat_logits}
    combined: dict[str, float | int | None] = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
    for setting, value in (("top_p", 0.9), ("top_k", 50)):
        for name, make in shapes.items():
            table = f"{setting.replace('_', '-')} {value} from probabilities"
            operator = f"{setting}_sampling_from_probs"
            stated = FLASHINFER[setting, name]
            yield from batches(table, name, operator, make, {setting: value}, stated=stated)
    for name, make in shapes.items():
        table = "k from 1,000 down to 1 across the rows, vocabulary 129,280"
        yield from batches(table, name, "top_k_sampling_from_probs", make, {"top_k": None}, 129280)
    for name, make in shapes.items():
        table = "From logits: temperature 0.8, top-k 50 and top-p 0.9"
        yield from batches(table, name, "sample", make, combined)

    table = "GPT-2's logits, vocabulary 50,257"
    yield from batches(table, "top-p 0.9", "sample", gpt2_logits, {"top_p": 0.9}, 50257)
    yield from batches(table, "all three", "sample", gpt2_logits, combined, 50257)

    table = "Other settings and the slow cases, from logits"
    yield from batches(table, "flat, no filter", "sample", flat_logits, {"temperature": 0.8})
    yield from batches(table, "flat, top-p 0.9", "sample", flat_logits, {"top_p": 0.9})
    label = f"flat {name_of(torch.bfloat16)}, top-p 0.9"
    yield from batches(table, label, "sample", flat_logits, {"top_p": 0.9}, dtype=torch.bfloat16)
    yield from batches(table, "flat, top-k 5,000", "sample", flat_logits, {"top_k": 5000})
    yield from batches(table, "all equal, top-p 0.9", "sample", equal_logits, {"top_p": 0.9})
