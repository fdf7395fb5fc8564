"""The engine's text, on real vocabularies. A mask makes a random model write what a test wants."""

import pickle

import pytest
import torch

from opkiln import llm
from py_tests.support.real_gguf import real_model
from py_tests.support.real_vocabularies import header_of, llama_cpp_file
from py_tests.support.tiny_models import tiny_model, with_tokenizer

pytestmark = pytest.mark.whole_program

TEXT = "Crème  brûlée\n\n窯は\U0001f3fa\U0001fae0 \tß ø x = [1, 2]; עברית"


@pytest.fixture(scope="module", params=["llama-spm", "llama-bpe", "qwen2", "gemma-4"])
def engine(request, tmp_path_factory):
    folder, header = tmp_path_factory.mktemp("model"), header_of(llama_cpp_file(request.param))
    sizes = {"vocab_size": len(header["tokens"]), "hidden_size": 32, "num_hidden_layers": 1}
    tiny_model("llama", folder / "bare.gguf", **sizes)
    return llm.Engine(llm.Decoder(with_tokenizer(folder / "bare.gguf", folder / "m.gguf", header)))


def written(engine, tokens, prompt="A", **settings):
    places = torch.arange(len(engine.tokenizer))
    settings = {
        "max_tokens": len(tokens),
        "mask": lambda reply: places == tokens[len(reply)],
    } | settings
    engine.add(llm.Request(prompt, **settings))
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return [output.text for output in outputs], outputs[-1].finish


def tokens_of(engine, text):
    return engine.tokenizer.encode(text, add_special_tokens=False)


def test_text_comes_in_whole_characters(engine):
    tokens, end = tokens_of(engine, TEXT), engine.tokenizer.eos_token_id
    pieces, finish = written(engine, [*tokens, end], prompt=[end])
    assert ("".join(pieces), finish) == (TEXT, "stop")


def test_random_tokens_give_the_tokenizers_text(engine):
    tokenizer = engine.tokenizer
    start = tokens_of(engine, "A")
    for _ in range(20):
        tokens = torch.randint(300, len(tokenizer) - 7000, (40,)).tolist()
        expected = tokenizer.decode(start + tokens, skip_special_tokens=True)
        assert "A" + "".join(written(engine, tokens, start, stop=())[0]) == expected


def test_a_reply_that_ends_inside_a_character(engine):
    tokens = tokens_of(engine, "a\U00013000")[:-1]
    pieces, finish = written(engine, tokens)
    assert ("".join(pieces).strip(), finish) == ("a\ufffd", "length")


@pytest.mark.parametrize(
    ("stop", "kept"),
    [
        (["."], TEXT),
        ("\n\n", "Crème  brûlée"),
        (["ûl", "me  b"], "Crè"),
        (["\U0001fae0"], "Crème  brûlée\n\n窯は\U0001f3fa"),
        (["brûlée!", "עברית and more"], TEXT),
    ],
)
def test_a_stop_string_ends_the_text_before_it(engine, stop, kept):
    tokens, end = tokens_of(engine, TEXT), engine.tokenizer.eos_token_id
    pieces, finish = written(engine, [*tokens, end, 500], prompt=[end], stop=stop)
    assert ("".join(pieces), finish) == (kept, "stop")
    assert (len(pieces) == len(tokens) + 1) == (kept == TEXT)


def test_a_control_tokens_name_in_stop_stops_at_that_token(engine):
    tokenizer, (word, *_) = engine.tokenizer, tokens_of(engine, "a")
    added = tokenizer.added_tokens_decoder
    others = {token for token in added if added[token].special} - llm.stop_tokens(tokenizer)
    control = max(others)
    tokens = [word, control, word, tokenizer.eos_token_id, word]
    assert len(written(engine, tokens, stop=added[control].content)[0]) == 2
    assert len(written(engine, tokens[2:], stop=added[control].content)[0]) == 2
    assert len(written(engine, tokens)[0]) == 4


@pytest.mark.xdist_group("real_model")
def test_messages_in_and_out():
    engine = llm.Engine(pickle.loads(pickle.dumps(llm.Decoder(real_model()))))
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (first,) = engine.run([llm.Request(messages, temperature=0)])
    assert (first.text, first.finish) == ("The capital of France is Paris.", "stop")
    messages += [first.message, {"role": "user", "content": "And of Italy?"}]
    (second,) = engine.run([llm.Request(messages, temperature=0, stop=["."])])
    assert second.text.endswith("Rome")
    assert engine.stats.reused_tokens == (len(first.prompt) + len(first.tokens) - 1) // 16 * 16
