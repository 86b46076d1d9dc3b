"""Tiny tokenizers and random models, written to disk as real ones are."""

import json

import numpy as np
import safetensors.numpy
import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
#: Like Qwen3's: only answers after the last question keep their reasoning.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ERNIE = (
    "{{ cls_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content + '\n' }}"
    "{% elif m.role == 'user' %}{{ 'User: ' + m.content + '\n' }}"
    "{% else %}Assistant: {{ m.content + sep_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt is undefined or add_generation_prompt %}Assistant: {% endif %}"
)
#: Like that of ERNIE-4.5-21B-A3B-Thinking: it wraps answers, and always ends in its prompt.
THINKING = (
    "<|im_start|>system\n{{ tools | tojson if tools else 'think' }}<|im_end|>\n\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
    "{% if loop.last %}<think>\n{{ m.thoughts }}\n</think>\n{% endif %}"
    "{% if m.content %}<response>\n{{ m.content }}\n</response>\n{% endif %}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>\n{% endfor %}"
    "{% endif %}<|im_end|>\n\n{% endfor %}{{ '<|im_start|>assistant\n<think>\n' }}"
)
#: Like that of ERNIE-4.5-VL: its prompt opens a think tag, which a plain answer does not have.
ERNIE_VL = (
    "<|begin_of_sentence|>{% for m in messages %}"
    "{% if m.role == 'user' %}User: {{ m.content }}"
    "{% elif m.role == 'system' %}{{ m.content + '\n' }}"
    "{% elif m.role == 'assistant' %}{{ '\nAssistant: ' }}"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|end_of_sentence|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\nAssistant: <think>' }}{% endif %}"
)
#: Like that of its Thinking model: it has tools, and a line break before the think tag.
ERNIE_VL_THINKING = (
    "<|begin_of_sentence|>{% if tools %}<tool_list>{{ tools | tojson }}</tool_list>\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}User: {{ m.content }}"
    "{% elif m.role == 'tool' %}User: <tool_output>{{ m.content }}</tool_output>"
    "{% elif m.role == 'assistant' %}{{ '\nAssistant: ' }}{% if m.reasoning_content %}"
    "{{ '\n<think>\n' + m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>\n{% endfor %}"
    "<|end_of_sentence|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\nAssistant: \n<think>\n' }}{% endif %}"
)
_WORDS = ("user", "assistant", "system", "Ġthe", "Ġcat", "Ġdog", "Ġred", "Ġsat", "ĊĊ", "ĠĠ")


def write_tokenizer(folder, template=CHATML, specials=(), plain=(), **settings):
    """Byte-level BPE with a few merges. Nothing is trained, so ids never change."""
    vocabulary = {c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    for word in _WORDS:
        for end in range(2, len(word) + 1):
            if word[:end] not in vocabulary:
                vocabulary[word[:end]] = len(vocabulary)
                merges.append((word[: end - 1], word[end - 1]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *specials])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|im_end|>",
        "chat_template": template,
    } | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_pieces(folder, *, add_dummy_prefix):
    """A SentencePiece file with ERNIE's template. Rare characters fall back to bytes."""
    begin, separator = "<|begin_of_sentence|>", "<|end_of_sentence|>"
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(['the cat sat, the red dog {"name": 12}'] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            user_defined_symbols=[begin, separator],
            normalization_rule_name="identity",
            add_dummy_prefix=add_dummy_prefix,
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    settings = {"chat_template": ERNIE, "cls_token": begin, "sep_token": separator}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def load_tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def write_model(
    folder, seed=0, hidden=32, layers=2, vocabulary=320, has_head=False, experts=0, **changes
):
    """`changes` go to config.json alone."""
    inner, head_dim = 2 * hidden, hidden // 4
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    feed_forward = {
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    if experts:
        feed_forward = {
            "block_sparse_moe.router.layer": (experts, hidden),
            "block_sparse_moe.input_linear": (experts, 2 * inner, hidden),
            "block_sparse_moe.output_linear": (experts, hidden, inner),
        }
        routed = {"model_type": "granitemoe", "num_local_experts": experts}
        changes = routed | {"num_experts_per_tok": 4, "attention_multiplier": 0.2} | changes
    for number in range(layers):
        for name, shape in {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (2 * head_dim, hidden),
            "self_attn.v_proj": (2 * head_dim, hidden),
            "self_attn.o_proj": (hidden, hidden),
            **feed_forward,
        }.items():
            shapes[f"model.layers.{number}.{name}.weight"] = shape
    if has_head:
        shapes["lm_head.weight"] = (vocabulary, hidden)
    random = np.random.RandomState(seed)
    weights = {
        name: random.normal(len(shape) == 1, 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    write_tokenizer(folder)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    settings = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": not has_head,
        "eos_token_id": load_tokenizer(folder).token_to_id("<|im_end|>"),
    }
    (folder / "config.json").write_text(json.dumps(settings | changes))
    return folder
