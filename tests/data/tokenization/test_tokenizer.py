"""Our piecewise encoding, and `fastokens`, against the libraries that define the right ids."""

import json
import random

import pytest
import sentencepiece
import tokenizers
from support import tiny
from support.rows import (
    chat,
    contents,
    expected_targets,
    random_chats,
    sentence,
    targets,
    trained_texts,
)
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

from erniekit import SFTReader, TextReader
from erniekit.data.index import builder
from erniekit.data.tokenization import encoder
from erniekit.data.tokenization.encoder import TextEncoder
from erniekit.data.tokenization.tokenizer import Tokenizer
from erniekit.data.tokenization.vocabulary import Place, as_list

CORPUS = [sentence(random.Random(n)) + " User: Assistant: <>/|\n" for n in range(200)]


def test_the_fast_encoder_equals_tokenizers_on_odd_text():
    tokenizer = Tokenizer(tiny.REAL_MODEL)
    reference = tiny.load_tokenizer(tokenizer.folder)
    definition = tokenizer.vocabulary.definition((), Place.START)
    slow = tokenizer.vocabulary.plain_encoder((), Place.START)
    fast = encoder.with_fast_encoder(definition, slow)
    assert fast is not slow

    generator = random.Random(0)
    parts = [*" \n\t\r'.-1½²٣a你😀\x04\xa0", "  ", "'s", "'LL", "the", "42", "e\u0301"]
    texts = ["".join(generator.choices(parts, k=generator.randint(1, 12))) for _ in range(20_000)]
    characters = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    texts += [f"a{c} {c}'s  {c}.1" for c in characters if c.isprintable() or ord(c) % 50 == 0]
    for text, expected in zip(texts, reference.encode_batch_fast(texts)):
        assert as_list(fast(text)) == expected.ids, ascii(text)


def test_workers_build_the_same_index_even_if_the_fast_encoder_errs(
    model, data, tmp_path, monkeypatch
):
    rows = data(random_chats(1200))
    expected = contents(SFTReader(rows, model))
    monkeypatch.setattr(builder, "PARALLEL_FROM_BYTES", 0)
    assert contents(SFTReader(rows, model, cache_dir=tmp_path / "workers")) == expected

    with_fast_encoder = encoder.with_fast_encoder

    def without_merges(definition, reference):
        definition["model"]["merges"] = []
        return with_fast_encoder(definition, reference)

    monkeypatch.setattr(encoder, "_PROBES", ())
    monkeypatch.setattr(encoder, "_CHECK_EVERY", 16)
    monkeypatch.setattr(encoder, "with_fast_encoder", without_merges)
    assert contents(SFTReader(rows, model, cache_dir=tmp_path / "wrong")) == expected


@pytest.mark.parametrize("style", ["first", "always", "prepend", "byte_level"])
def test_pieces_encode_as_the_whole_does(tmp_path, style):
    reference = tokenizers.Tokenizer(models.BPE())
    if style == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        reference.normalizer = normalizers.Sequence(steps)
    elif style == "byte_level":
        reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style)
    reference.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=80, show_progress=False))
    flags = {"<s>": {}, "<r>": {"rstrip": True}, "<l>": {"lstrip": True}}
    reference.add_special_tokens([AddedToken(t, special=True, **f) for t, f in flags.items()])
    reference.save(str(tmp_path / "tokenizer.json"))
    ours = TextEncoder(Tokenizer(tmp_path))

    generator = random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices([*flags, "cat", " dog", " ", "\n"], k=6))
        assert as_list(ours.encode(text)) == reference.encode(text).ids, repr(text)
    assert "".join(map(reference.id_to_token, as_list(ours.encode("cat", Place.MID_TEXT)))) == "cat"


def test_a_sentencepiece_file_alone_serves_as_a_tokenizer(tmp_path, data):
    begin, separator = "<|begin_of_sentence|>", "<|end_of_sentence|>"
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            user_defined_symbols=[begin, separator],
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    [batch] = SFTReader(data([chat("q", "the cat")]), tmp_path, chat_template="chatml")
    labels = [label for label in batch["labels"][0].tolist() if label != -100]
    assert reference.decode(labels).startswith("the cat") and labels[-1] == reference.eos_id()

    settings = {"chat_template": tiny.ERNIE, "cls_token": begin, "sep_token": separator}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    prompt = reference.encode(f"{begin}User: red dog\nAssistant: ")
    expected = expected_targets((prompt, [*reference.encode("the cat"), reference.eos_id()]))
    assert targets(SFTReader(data([chat("red dog", "the cat")]), tmp_path)) == expected

    [batch] = SFTReader(data([chat(separator, "a")]), tmp_path)
    assert batch["input_ids"][0].tolist().count(reference.piece_to_id(separator)) == 1

    for switch in ({}, {"add_bos_token": False}, {"add_bos_token": True}, {}):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(switch))
        [batch] = TextReader(data([{"text": "the cat"}]), tmp_path)
        has_start = int(batch["input_ids"][0, 0]) == reference.bos_id()
        assert has_start == switch.get("add_bos_token", True)

    # As in a copy of PaddleOCR-VL without tokenizer.json.
    added = {320: ("<fcel>", False), 321: ("<nl>", False), 322: ("<|x|>", True)}
    described = {n: {"content": text, "special": flag} for n, (text, flag) in added.items()}
    settings["added_tokens_decoder"] = described
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    reader = SFTReader(data([chat("q", "<fcel>the<nl><|x|>")]), tmp_path)
    labels = [label for label in next(iter(reader))["labels"][0].tolist() if label != -100]
    assert labels[:-1] == [320, *reference.encode("the"), 321, *reference.encode("<|x|>")]
    replies = reader._loader.dataset.processor.reply_parser
    assert replies.parse_tokens([], [*labels, 322]).text == "<fcel>the<nl><|x|>"


def test_other_stop_ids_make_another_index(tmp_path, data):
    template = tiny.CHATML.replace("<|im_end|>", "<|im_end|><|eot|>")
    folder = tiny.write_tokenizer(tmp_path / "a", template, ["<|eot|>"], eos_token="<|endoftext|>")
    rows, reference = data([chat("q", "a")]), tiny.load_tokenizer(folder)
    for stop, trained in {"<|eot|>": "a<|im_end|><|eot|>", "<|im_end|>": "a<|im_end|>"}.items():
        settings = {"eos_token_id": [reference.token_to_id(stop)]}
        (folder / "generation_config.json").write_text(json.dumps(settings))
        assert trained_texts(SFTReader(rows, folder), reference) == [trained]
