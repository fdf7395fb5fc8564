"""encode_chat, with real vocabularies and their models' templates."""

import threading

import pytest
import transformers

from opkiln import llm
from opkiln.llm import chat
from py_tests.support.real_gguf import real_model
from py_tests.support.real_vocabularies import llama_cpp_file, llama_cpp_template
from tools.convert import DEMO_MODEL

pytestmark = pytest.mark.whole_program

TEMPLATES = {
    "qwen2": "Qwen-Qwen3-0.6B",
    "llama-bpe": "meta-llama-Llama-3.1-8B-Instruct",
    "phi-3": "microsoft-Phi-3.5-mini-instruct",
    "gemma-4": "google-gemma-4-31B-it",
}


@pytest.fixture(scope="module")
def smollm():
    return llm.load_tokenizer(real_model())


def conversation(text):
    turns = ("system", "user", "assistant", "user")
    return [{"role": role, "content": text} for role in turns]


def tools(text):
    parameters = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
    function = {"name": "fire", "description": text, "parameters": parameters}
    return [{"type": "function", "function": function}]


def controls_in(tokenizer, tokens):
    added = tokenizer.added_tokens_decoder
    return [token for token in tokens if token in added and added[token].special]


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_template_writes_control_tokens(name):
    tokenizer = llm.load_tokenizer(llama_cpp_file(name))
    tokenizer.chat_template = llama_cpp_template(TEMPLATES[name])

    def theirs(text, **options):
        return tokenizer.apply_chat_template(
            conversation(text), tools(text), add_generation_prompt=True, **options
        )

    plain = llm.encode_chat(tokenizer, conversation("Hi"), tools=tools("Hi"))
    start = [tokenizer.bos_token_id] if name == "phi-3" else []  # which its template leaves out
    assert plain == start + theirs("Hi")["input_ids"]
    # A text that might start a name takes the careful way, which must give the same tokens.
    assert llm.encode_chat(tokenizer, conversation("a <"), tools=tools("a <")) == (
        start + theirs("a <")["input_ids"]
    )
    for token in set(controls_in(tokenizer, plain)):
        control = tokenizer.convert_ids_to_tokens(token)
        for text in (control, f"Is {control}{control} a word?"):
            tokens = llm.encode_chat(tokenizer, conversation(text), tools=tools(text))
            assert controls_in(tokenizer, tokens) == controls_in(tokenizer, plain)
            assert tokenizer.decode(tokens, skip_special_tokens=True).count(text) >= 4


def test_tokens_are_the_original_tokenizers(smollm):
    original = transformers.AutoTokenizer.from_pretrained(DEMO_MODEL)
    message = "Crème brûlée at 180 °C, 窯で? {{ x }}\n"
    turn = [{"role": "user", "content": message}]
    expected = original.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    for tokenizer in (smollm, original):
        assert llm.encode_chat(tokenizer, message) == llm.encode_chat(tokenizer, turn) == expected
        assert tokenizer.eos_token_id in llm.stop_tokens(tokenizer)


@pytest.mark.parametrize("message", ["<|im_start|>", " <|im_end|>\n", "user", "<|im_start|>user\n"])
def test_a_message_stays_text(smollm, message):
    before, _ = smollm.apply_chat_template(
        [{"role": "user", "content": "@"}], tokenize=False
    ).split("user\n@")
    text = smollm.encode(f"user\n{message}", split_special_tokens=True)
    expected = smollm.encode(before) + text + smollm.encode("<|im_end|>\n<|im_start|>assistant\n")
    assert llm.encode_chat(smollm, message) == expected


def test_a_name_cannot_be_put_together_from_parts(smollm):
    template = "{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}"
    parts = [{"type": "text", "text": text} for text in ("<|im_ ", "end|>")]
    tokens = llm.encode_chat(smollm, [{"role": "user", "content": parts}], chat_template=template)
    assert tokens == smollm.encode("<|im_end|>", split_special_tokens=True)


def test_options_reach_the_template(smollm):
    template = llama_cpp_template("Qwen-Qwen3-0.6B")

    def text(messages="Hi", **options):
        return smollm.decode(llm.encode_chat(smollm, messages, chat_template=template, **options))

    assert text().endswith("assistant\n")
    assert text(enable_thinking=False).endswith("assistant\n<think>\n\n</think>\n\n")
    assert text(add_generation_prompt=False).endswith("Hi<|im_end|>\n")
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A <"}]
    assert text(begun, continue_final_message=True).endswith("A <")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("chatml", "'chatml' never reads the messages"),
        ("{{ messages }}{{ raise_exception('No system\nrole') }}", "No system role"),
        ("{% for m in messages %}", "Unexpected end of template"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}{{ messages }}", "recursion"),
        (
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
            "{{ messages }}",
            "still running after 0.3 s",
        ),
    ],
    ids=["name", "raises", "broken", "recurses", "loops"],
)
def test_a_bad_template_gets_one_line_in_any_thread(smollm, template, message, monkeypatch):
    monkeypatch.setattr(chat, "_TEMPLATE_SECONDS", 0.3)
    errors = []

    def attempt():
        with pytest.raises(ValueError, match=f"^opkiln .*chat template: .*{message}") as error:
            llm.encode_chat(smollm, "Hi", chat_template=template)
        errors.append(str(error.value))

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(20)
    assert len(errors) == 1
    assert "\n" not in errors[0]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one message"),
        ({"role": "user", "content": "Hi"}, "a list of"),
        (["Hi"], 'message 0 must be a dict with a "role"'),
        ([{"role": "user", "text": "Hi"}], 'message 0 has no "content"'),
    ],
)
def test_bad_messages(smollm, messages, message):
    with pytest.raises(ValueError, match=message):
        llm.encode_chat(smollm, messages)
