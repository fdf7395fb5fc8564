"""Qwen 3.5 beside transformers, and recurrent state in the engine."""

from contextlib import suppress

import pytest
import torch

from opkiln import hf, llm
from opkiln.gguf_file import GgufError, GgufFile
from py_tests.support.memory import no_memory_left
from py_tests.support.tiny_models import logits_in_pieces, prompts, rewritten, tuned
from py_tests.support.tiny_qwen35 import tiny_qwen35

pytestmark = pytest.mark.whole_program


@pytest.fixture
def model(path):
    return tiny_qwen35(path)


@pytest.fixture
def decoder(model, path, device):
    return llm.Decoder(path, device, torch.float32)


def test_logits_match_transformers(model, path, device):
    tokens, ends = torch.randint(300, (3, 120)), [1, 3, 70, 71, 72, 80, 120]
    places = [end - 1 for end in ends]
    expected = model(tokens).logits[:, places]
    ours = logits_in_pieces(llm.Decoder(path, device, torch.float32), tokens, ends)
    packed = hf.from_gguf(path, device, torch.float32)(tokens.to(device)).logits[:, places].cpu()
    torch.testing.assert_close((ours, packed), (expected, expected), rtol=0, atol=2e-4)
    for dtype in (torch.bfloat16, torch.float16):
        error = logits_in_pieces(llm.Decoder(path, device, dtype), tokens, ends) - expected
        theirs = tiny_qwen35(path).to(dtype)(tokens).logits[:, places] - expected
        assert error.square().mean() < theirs.square().mean()


def test_the_decoder_compiles(decoder):
    tokens, ends = torch.randint(300, (2, 50)), [20, 47, 50]
    compiled = torch.compile(decoder, fullgraph=True, dynamic=True, backend="aot_eager")
    expected = logits_in_pieces(decoder, tokens, ends)
    torch.testing.assert_close(logits_in_pieces(decoder, tokens, ends, compiled), expected)


def test_the_decoder_needs_a_state_for_each_row(decoder):
    zeros = torch.zeros(2, 1, dtype=torch.long, device=decoder.device)
    with pytest.raises(RuntimeError, match="state of 1 sequences, but tokens has 2 rows"):
        decoder(zeros, zeros[:, 0], zeros, decoder.new_caches(1))


def test_an_adapter_of_peft_has_its_heads_reordered(model, decoder):
    adapted, (prompt,) = tuned(model), prompts(40)
    request = llm.Request(prompt, 0, prompt_logprobs=True, adapter=llm.Adapter(decoder, adapted))
    (result,), tokens = llm.Engine(decoder).run([request]), torch.tensor([prompt])
    scores = adapted(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0]
    assert result.prompt_logprobs == pytest.approx(scores.tolist(), abs=1e-3)


def test_a_file_runs_with_part_of_an_mtp_block(model, path):
    file = GgufFile(path)
    block = {
        name.replace("blk.1.", "blk.4."): file.packed(name) for name in file if "blk.1." in name
    }
    block["blk.4.nextn.enorm.weight"] = torch.ones(128)
    recurrent = [True, False, True, True, False]
    settings = {
        "block_count": 5,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": recurrent,
    }
    decoder = llm.Decoder(rewritten(path, settings=settings, tensors=block))
    assert decoder.shape.layers == 4
    assert list(decoder.state_dict()) == list(llm.Decoder(path).state_dict())

    alone = {name: None for name in file if name.startswith("blk.")} | block
    with pytest.raises(GgufError, match="a multi-token prediction head, and not the model"):
        llm.Decoder(rewritten(path, settings=settings, tensors=alone))


def test_layers_follow_the_interval_without_a_list(path):
    kinds = ["linear_attention", "linear_attention", "full_attention", "linear_attention"]
    model, tokens = tiny_qwen35(path, (), layer_types=kinds), torch.randint(300, (1, 9))
    settings = {"attention.recurrent_layers": None, "full_attention_interval": 3}
    ours = logits_in_pieces(llm.Decoder(rewritten(path, settings=settings)), tokens, [9])
    torch.testing.assert_close(ours, model(tokens).logits[:, -1:], rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention.recurrent_layers": [True, False]}, "2 attention.recurrent_layers for 4"),
        ({"attention.recurrent_layers": "all"}, "must have a list of numbers"),
        ({"rope.dimension_sections": [1, 1, 1, 1]}, "a fourth section"),
        ({"rope.dimension_count": 34}, "rotates 34 of a head's 32"),
        ({"ssm.conv_kernel": 5}, "a convolution of width 5"),
        ({"ssm.state_size": 20}, "recurrent heads of size 20"),
        ({"ssm.group_count": 4}, "6 value heads on 4 key heads"),
        ({"nextn_predict_layers": 4}, "4 of 4 blocks for multi-token prediction"),
    ],
)
def test_a_header_that_cannot_run(settings, message, model, path):
    with pytest.raises(GgufError, match=message):
        llm.Decoder(rewritten(path, settings=settings))


def read_and_greedy(engine, model, *prompts, count=1, **options):
    """How many of the prompts' tokens the engine reads. Its replies must be transformers'."""
    before = engine.stats.reused_tokens
    requests = [llm.Request(prompt, count, temperature=0, **options) for prompt in prompts]
    results = engine.run(requests)
    for result in results:
        logits = model(torch.tensor([[*result.prompt, *result.tokens]])).logits[0]
        assert logits[-count - 1 : -1].argmax(1).tolist() == result.tokens
    total = sum(len(result.prompt) for result in results)
    return total - (engine.stats.reused_tokens - before), results[0].tokens


def test_a_chats_next_turn_goes_on_from_the_reply_or_from_the_prompt(model, decoder):
    engine, (first, more) = llm.Engine(decoder, chunk=64), prompts(99, 20)
    read, reply = read_and_greedy(engine, model, first, count=50)
    assert read == 99
    assert read_and_greedy(engine, model, first + reply + more)[0] == 169 - 144
    # As when a template drops <think> from the end of the prompt.
    assert read_and_greedy(engine, model, first[:-4] + more)[0] == 115 - 80
    engine.release_memory()
    assert read_and_greedy(engine, model, first)[0] == 99


def test_samples_and_a_common_start_are_read_once(model, decoder):
    engine, (system, *users) = llm.Engine(decoder), prompts(70, *[60] * 6)
    assert read_and_greedy(engine, model, users[0], count=3, n=5)[0] == 60 + 4 * 12
    together = [system + user for user in users[:3]]
    assert read_and_greedy(engine, model, *together, count=3)[0] == 130 + 2 * (130 - 64)
    # One at a time, it is the second that shows where prompts part.
    engine.release_memory()
    reads = [read_and_greedy(engine, model, system + user)[0] for user in users[3:]]
    assert reads == [130, 130, 130 - 64]


def budget(decoder, pages, states):
    return sum(cache.nbytes for cache in decoder.new_caches(pages, states))


def test_memory_moves_between_states_and_pages(model, decoder):
    memory = budget(decoder, 0, 60)
    page, state = budget(decoder, 1, 0), budget(decoder, 0, 1)
    engine = llm.Engine(decoder, memory=memory)

    def most_at_once():
        for prompt in prompts(*[5] * 100):
            engine.add(llm.Request(prompt, 8, stop=()))
        most = 0
        while engine.busy:
            most = max(most, len(engine.step()))
            assert engine.stats.cache_bytes <= memory
        return most

    assert most_at_once() > 20
    assert (memory - 2 * state) // page * 16 > 1900
    read_and_greedy(engine, model, *prompts(1800), count=100)
    assert most_at_once() > 20


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_pages_that_take_all_memory_make_way_for_a_state(decoder):
    """The pages get one of the allocator's blocks of 20 MB, which small tensors cannot share."""
    requests = [llm.Request(prompt, 3, temperature=0) for prompt in prompts(*[300] * 8)]
    ample, engine, replies = llm.Engine(decoder), llm.Engine(decoder), [[] for _ in requests]
    expected, outputs = [result.tokens for result in ample.run(requests)], []
    for request in requests:
        engine.add(request)
    with no_memory_left(but=21 << 20), suppress(torch.OutOfMemoryError):
        outputs += engine.step()
    has_states = engine.stats.cache_bytes % budget(decoder, 1, 0) > 0
    assert has_states
    assert engine.stats.cache_bytes < ample.stats.cache_bytes
    while engine.busy:
        outputs += engine.step()
    for output in outputs:
        replies[output.request].append(output.token)
    assert replies == expected


def test_the_least_budget_has_one_state(model, decoder):
    with pytest.raises(ValueError, match="bytes of one page and one state"):
        llm.Engine(decoder, memory=budget(decoder, 1, 1) - 1)
    engine = llm.Engine(decoder, memory=budget(decoder, 4, 1))
    read_and_greedy(engine, model, *prompts(40, 9, 50), count=10)
    (result,) = engine.run([llm.Request(prompts(60)[0], 10, stop=())])
    assert (result.finish, len(result.tokens)) == ("error", 5)
