"""Drafts from each source change no token, whether they are right or wrong."""

import dataclasses
import random

import pytest
import torch

from opkiln import llm
from opkiln.gguf_file import GgufError, GgufFile
from py_tests.support import stand_ins
from py_tests.support.tiny_models import (
    assert_scores_match,
    prompts,
    rewritten,
    tiny_model,
    tuned,
    with_tokenizer,
)
from py_tests.support.tiny_moe import tiny_moe
from py_tests.support.tiny_mtp import greedy_drafts, with_head
from py_tests.support.tiny_qwen35 import tiny_qwen35

pytestmark = pytest.mark.whole_program

WRITERS = {
    "dense": lambda path: tiny_model("llama", path, max_position_embeddings=2000),
    "windowed": lambda path: tiny_moe("gpt-oss", path),
    "recurrent": tiny_qwen35,
}
PAIRS = [
    *((kind, source) for kind in WRITERS for source in ("ngram", "itself", "other")),
    ("recurrent", "head"),
]
each_pair = pytest.mark.parametrize(("kind", "source"), PAIRS)
# Every model here ranks its first tokens alike, by a bias. Among those, when it is hot enough, a
# seed gives each the same one.
BIAS = {token: 140.0 - 15 * token for token in range(8)}
AGREEING = {"temperature": 1e9, "top_k": 8}
UNBIASED = {token: -bias for token, bias in BIAS.items()}


def write_biased(kind, path):
    model, bias = WRITERS[kind](path), torch.zeros(300)
    bias[list(BIAS)] = torch.tensor(list(BIAS.values()))
    model.lm_head.bias = torch.nn.Parameter(bias, requires_grad=False)
    rewritten(path, tensors={"output.bias": bias}).replace(path)
    return model


@dataclasses.dataclass
class Setup:
    model: torch.nn.Module
    decoder: llm.Decoder
    draft: object

    def engines(self, **options):
        plain = llm.Engine(self.decoder, draft=None)
        return llm.Engine(self.decoder, draft=self.draft, **options), plain


def setup_of(kind, source, path, device):
    model, other = write_biased(kind, path), path.with_name("other.gguf")
    if source == "head":
        path = with_head(path, own=["shared_head_norm"])[0]
    if source == "other":
        write_biased({"dense": "recurrent", "recurrent": "windowed"}.get(kind, "dense"), other)
    decoder = llm.Decoder(path, device, torch.float32)
    drafts = {"ngram": "ngram", "itself": decoder, "other": other, "head": "auto"}
    return Setup(model, decoder, drafts[source])


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert (one.tokens, one.finish, one.error) == (other.tokens, other.finish, other.error)
        assert one.logprobs == pytest.approx(other.logprobs, abs=5e-4)
        assert one.prompt_logprobs == pytest.approx(other.prompt_logprobs, abs=5e-4)
        assert [set(top) for top in one.top_logprobs] == [set(top) for top in other.top_logprobs]


def few(count):
    return dict.fromkeys(range(count), 1e3)


def random_request(draw, start, adapters):
    prompt = start[: draw.choice([0, 16, 33, 70])] + prompts(draw.randint(1, 30))[0]
    # From drafts that are all wrong to all right.
    agreement = draw.choice(
        [
            {"temperature": 0, "logit_bias": UNBIASED},
            {"logit_bias": UNBIASED},
            AGREEING | {"top_k": 11},
            AGREEING,
            {"logit_bias": few(1)},
            {"logit_bias": few(2), "temperature": 5},
        ]
    )
    extras = draw.choice(
        [
            {},
            {"top_p": 0.9},
            {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.2},
            {"logprobs": 2, "prompt_logprobs": True},
            {"n": 3},
            {"stop": range(10, 300, 20)},
            {"mask": torch.arange(300) != 7},
            {
                "mask": lambda reply: (
                    torch.arange(300) != len(reply) // 9 + 1 if len(reply) > 5 else None
                )
            },
        ]
    )
    options = {"seed": draw.getrandbits(32), "adapter": draw.choice(adapters), "logprobs": 0}
    return llm.Request(prompt, draw.randint(1, 70), **options | agreement | extras)


@pytest.mark.parametrize(
    ("pages", "chunk", "max_batch", "count"),
    [(None, 2048, 512, 3), (None, 20, 1, 7), (22, 24, 6, 2), (None, 50, 3, None)],
)
@each_pair
def test_a_mixed_batch_has_the_tokens_that_it_has_without(
    kind, source, pages, chunk, max_batch, count, path, device
):
    setup, draw = setup_of(kind, source, path, device), random.Random(chunk)
    adapter = llm.Adapter(setup.decoder, tuned(setup.model, target_modules=["q_proj", "o_proj"]))
    start = prompts(70)[0]
    requests = [random_request(draw, start, [None, None, adapter]) for _ in range(14)]
    memory = pages and 2 * sum(each.nbytes for each in setup.decoder.new_caches(pages, 4))
    ours, plain = setup.engines(memory=memory, chunk=chunk, max_batch=max_batch, draft_tokens=count)
    assert_same(ours.run(requests), plain.run(requests))
    assert ours.stats.used_pages == 0
    if count:
        assert 0 < ours.stats.accepted_tokens < ours.stats.drafted_tokens


@each_pair
def test_drafts_that_are_all_right_or_all_wrong(kind, source, path, device):
    setup = setup_of(kind, source, path, device)
    right = llm.Request([0] * 21, 101, seed=0, stop=(), logprobs=0, **AGREEING)
    wrong = dataclasses.replace(right, temperature=0, logit_bias={299: 1e3})
    if (
        source == "ngram"
    ):  # The wrong reply counts upward, and in the prompt 299 follows each three.
        right = dataclasses.replace(wrong, logit_bias=few(1))
        cycle = [token for first in range(120) for token in (first, first + 1, first + 2, 299)]
        rising = {token: 1e5 - 200 * token for token in range(3, 200)}
        wrong = dataclasses.replace(
            wrong, prompt=[*cycle, 0, 1, 2], logit_bias=rising, presence_penalty=1e6
        )
    for request, share in ((right, 1), (wrong, 0)):
        engine, plain = setup.engines(draft_tokens=3)
        results = engine.run([request])
        assert_same(results, plain.run([request]))
        assert_scores_match(setup.model, results)
        assert engine.stats.drafted_tokens > 60
        assert engine.stats.accepted_tokens == share * engine.stats.drafted_tokens


@pytest.mark.parametrize("alone", [False, True], ids=["in the file", "beside it"])
@pytest.mark.parametrize(
    ("architecture", "own"),
    [
        ("qwen35", ["shared_head_norm"]),
        ("qwen35", ["embed_tokens", "shared_head_head"]),
        ("qwen35moe", []),
    ],
)
def test_a_head_drafts_what_transformers_layers_would(architecture, own, alone, path, device):
    """With three tokens, so many drafts are right by chance that their count tells them apart."""
    write = (
        tiny_qwen35 if architecture == "qwen35" else lambda *a, **k: tiny_moe(architecture, *a, **k)
    )
    model = write(path, vocab_size=3)
    target, head = with_head(path, alone, own)
    decoder = llm.Decoder(path if alone else target, device, torch.float32)
    engine = llm.Engine(decoder, chunk=19, draft=target if alone else "auto", draft_tokens=3)
    start, total = torch.randint(3, (50,)).tolist(), 0
    for _ in range(25):  # Most start from a snapshot, and none is long enough to wait for one.
        prompt, before = start + torch.randint(3, (4,)).tolist(), engine.stats.accepted_tokens
        (result,) = engine.run([llm.Request(prompt, 9, temperature=0, stop=())])
        done, expected = 1, 0
        while count := max(min(3, 8 - done), 0):
            drafts = greedy_drafts(model, head, prompt + result.tokens[:done], count)
            right = [a == b for a, b in zip(drafts, result.tokens[done:], strict=False)]
            accepted = [*right, False].index(False)
            done, expected = done + accepted + 1, expected + accepted
        assert engine.stats.accepted_tokens - before == expected
        total += expected
    assert total > 20
    assert engine.stats.reused_tokens > 0


@pytest.mark.parametrize("source", ["itself", "head"])
def test_a_step_gives_one_token_and_a_later_mask_holds_at_once(source, path, device):
    replies = []
    for engine in setup_of("recurrent", source, path, device).engines(draft_tokens=5):
        number, tokens = engine.add(llm.Request([1, 2, 3], 60, seed=1, stop=(), **AGREEING)), []
        while engine.busy:
            outputs = engine.step()
            assert len(outputs) == 1
            tokens.append(outputs[0].token)
            if len(tokens) in (3, 20, 40):
                engine.set_mask(
                    number, torch.arange(300) < len(tokens) if len(tokens) != 20 else None
                )
            if len(tokens) == 30:
                engine.release_memory()
        replies.append(tokens)
    assert replies[0] == replies[1]
    assert max(replies[0][3:20]) < 3


def test_a_stop_string_ends_a_reply_within_its_drafts(path, device):
    tiny_model("llama", path)
    tokens = [chr(ord("a") + number % 26) + "z" * (number // 26) for number in range(300)]
    header = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["a z"]}
    path = with_tokenizer(path, path.with_name("text.gguf"), header)
    decoder = llm.Decoder(path, device, torch.float32)
    ours, plain = Setup(None, decoder, decoder).engines(draft_tokens=7)
    requests = [llm.Request([1], 90, seed=seed, stop=["za", "zq"]) for seed in range(6)]
    results = [[(each.text, each.tokens) for each in one.run(requests)] for one in (ours, plain)]
    assert results[0] == results[1]
    assert 0 < ours.stats.accepted_tokens < ours.stats.drafted_tokens


@pytest.mark.parametrize("source", ["itself", "head"])
def test_the_next_turn_goes_on_from_a_reply_that_had_drafts(source, path, device):
    setup = setup_of("recurrent", source, path, device)
    engine, _ = setup.engines(draft_tokens=3)
    request = llm.Request(prompts(21)[0], 200, stop=(), logprobs=0, **AGREEING)
    (first,) = engine.run([request])
    turn = dataclasses.replace(request, prompt=[*first.prompt, *first.tokens, 1, 2], max_tokens=20)
    assert_scores_match(setup.model, engine.run([turn]))
    assert engine.stats.reused_tokens > 221 - 96
    assert engine.stats.accepted_tokens == engine.stats.drafted_tokens


def test_a_draft_model_finds_its_keys_in_a_shared_prefix(path, device):
    engine, _ = setup_of("dense", "itself", path, device).engines(draft_tokens=3)
    prompt = prompts(90)[0]
    # The first request leaves pages that the drafter has not read, and the second some that it has.
    for count in (1, 30, 30):
        engine.run([llm.Request(prompt, count, 0, stop=())])
    assert engine.stats.reused_tokens == 160
    assert engine.stats.accepted_tokens == engine.stats.drafted_tokens > 40


def test_drafts_in_a_long_context(path, device):
    """A GPU attends in another way past 4,096 tokens."""
    tiny_model("llama", path, max_position_embeddings=5000)
    decoder = llm.Decoder(path, device, torch.float32)
    ours, plain = Setup(None, decoder, decoder).engines(draft_tokens=6)
    requests = [llm.Request(each, 60, seed=0, stop=(), logprobs=0) for each in prompts(4060, 9)]
    assert_same(ours.run(requests), plain.run(requests))
    assert ours.stats.accepted_tokens > 90


@pytest.mark.xdist_group("stand_ins")
def test_drafts_stop_where_long_rope_begins(device):
    decoder = llm.Decoder(stand_ins.stand_in("phi3-long")[1], device, torch.float32)
    ours, plain = Setup(None, decoder, decoder).engines(draft_tokens=7)
    requests = [llm.Request(each, 30, seed=0, stop=(), logprobs=0) for each in prompts(50, 53)]
    assert_same(ours.run(requests), plain.run(requests))


@pytest.mark.parametrize("kind", ["dense", "recurrent"])
def test_a_nan_in_a_wrong_draft_harms_nothing(kind, path, device):
    WRITERS[kind](path)
    file = GgufFile(path)
    table = file.dense("token_embd.weight").clone()
    head = file.dense("output.weight") if "output.weight" in file else table.clone()
    table[9] = torch.nan
    spoilt = rewritten(path, tensors={"token_embd.weight": table, "output.weight": head})
    nines = torch.zeros_like(head)
    nines[9] = torch.randn(128)
    nines[8] = -nines[9]
    draft = rewritten(path, tensors={"output.weight": nines}, name="nines.gguf")
    ours, plain = Setup(None, llm.Decoder(spoilt, device, torch.float32), draft).engines(
        draft_tokens=4
    )
    good = llm.Request(range(10, 40), 40, 0, stop=(), logit_bias={9: -torch.inf}, logprobs=0)
    requests = [good, dataclasses.replace(good, logit_bias={9: 1e3}), good]
    results = ours.run(requests)
    assert_same(results, plain.run(requests))
    assert [result.finish for result in results] == ["length", "error", "length"]


def test_the_engine_drafts_only_where_it_pays(path, device):
    def drafted(batch=1, **options):
        engine = llm.Engine(decoder)
        engine.run([llm.Request([i], 400, 0, stop=(), **options) for i in range(batch)])
        return engine.stats.drafted_tokens

    # Deep enough that the head is cheap beside it.
    tiny_qwen35(path, num_hidden_layers=24, layer_types=["linear_attention", "full_attention"] * 12)
    path = rewritten(path, tensors={"output.bias": 100.0 * (torch.arange(300) == 0)})
    decoder = llm.Decoder(with_head(path)[0], device, torch.float32)
    assert drafted() > 300
    assert 0 < drafted(logit_bias={0: -torch.inf}) < 20
    assert drafted(batch=17) == 0


def test_a_file_with_a_head_keeps_its_state_dict_and_its_budget(path, device):
    tiny_qwen35(path)
    decoder = llm.Decoder(target := with_head(path)[0], device, torch.float32)
    assert (decoder.shape.has_mtp_head, llm.Decoder(path).shape.has_mtp_head) == (True, False)
    assert list(decoder.state_dict()) == list(llm.Decoder(path).state_dict())
    engine = llm.Engine(decoder, memory=decoder.shape.cache_bytes(160, torch.float32))
    request = llm.Request(prompts(100)[0], 60, seed=0, stop=())
    (result,) = engine.run([request])
    assert result.finish == "length"
    target.unlink()
    assert llm.generate(decoder, [request]) == [result.tokens]


def test_a_draft_that_cannot_serve(path):
    def words(name, tokens):
        header = {"model": "gpt2", "tokens": [f"{tokens}{number}" for number in range(300)]}
        return with_tokenizer(path, path.with_name(name), header)

    tiny_qwen35(path)
    head = with_head(path, alone=True)[0]
    tiny_qwen35(narrow := path.with_name("narrow.gguf"), hidden_size=64)
    tiny_model("llama", large := path.with_name("large.gguf"), vocab_size=2000)
    for model, options, error, message in (
        (path, {"draft": 3}, TypeError, 'draft must be "auto"'),
        (path, {"draft": "ngrams"}, GgufError, "ngrams"),
        (path, {"draft_tokens": 2}, ValueError, "draft_tokens needs a draft"),
        (path, {"draft": "ngram", "draft_tokens": 8}, ValueError, "from 1 to 7, but is 8"),
        (path, {"draft": large}, ValueError, "vocabulary of 300 tokens, but has 2,000"),
        (path, {"draft": llm.Decoder(path, dtype=torch.half)}, ValueError, "device and dtype"),
        (words("a", "a"), {"draft": words("b", "b")}, ValueError, "its token 0 is .b0., not .a0."),
        (large, {"draft": head}, GgufError, "is an MTP head for qwen35, not for llama"),
        (narrow, {"draft": head}, GgufError, r"has shape \[128\], but the header calls for \[64\]"),
    ):
        with pytest.raises(error, match=message):
            llm.Engine(llm.Decoder(model), **options)
