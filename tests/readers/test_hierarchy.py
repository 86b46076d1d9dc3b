"""What the base reader owns, what each reader adds, and how a config becomes one."""

import inspect

import pytest
from support.rows import chat, contents, random_chats, trained_texts

from erniekit import BaseReader, ConfigError, DPOReader, SFTReader, TextReader, load_config
from erniekit.readers.fingerprint import code_fingerprint

SHOUTING = """
from erniekit import BaseReader, DPOReader, SFTReader

class Loud(SFTReader):
    def __init__(self, sources, tokenizer, **options):
        super().__init__(sources, tokenizer, **options | {"max_seq_len": 64})

    @classmethod
    def parse(cls, record):
        return {"prompt": "q", "completion": "LOUD"}

class Direct(BaseReader):
    pass

class Pairs(DPOReader):
    pass
"""


@pytest.fixture
def named(tmp_path, config):
    """A config whose `reader` is that class of SHOUTING."""
    (tmp_path / "mine.py").write_text(SHOUTING)
    return lambda name: load_config(config, [f"reader={tmp_path}/mine.py:{name}"])


@pytest.mark.parametrize("reader", [SFTReader, DPOReader, TextReader])
def test_each_reader_has_its_own_init_and_passes_the_device_up(reader, monkeypatch):
    assert inspect.signature(vars(reader)["__init__"]).parameters["device"].default == "auto"
    received = []
    monkeypatch.setattr(BaseReader, "__init__", lambda _, *a, **k: received.append((a, k)))
    reader("rows.jsonl", "model", device="xpu:3", seed=4)
    assert received == [(("rows.jsonl", "model"), {"device": "xpu:3", "seed": 4})]


def test_the_base_reader_reads_conversations(model, data):
    rows = data(random_chats(5))
    assert contents(BaseReader(rows, model)) == contents(SFTReader(rows, model))
    with pytest.raises(TypeError, match="no argument 'shufle'. Did you mean 'shuffle'"):
        SFTReader(rows, model, shufle=False)


def test_from_config_gives_the_reader_that_train_uses(named, tokenizer):
    reader = SFTReader.from_config(named("Loud"))
    assert set(trained_texts(reader, tokenizer)) == {"LOUD<|im_end|>"}
    assert next(iter(reader))["labels"].shape == [1, 64]
    assert type(SFTReader.from_config(named("Direct"))).__name__ == "Direct"
    with pytest.raises(ConfigError, match="other batches than SFTReader"):
        SFTReader.from_config(named("Pairs"))

    class Explicit(SFTReader):
        pass

    assert type(Explicit.from_config(named("Loud"))) is Explicit


@pytest.mark.parametrize(
    ("options", "packs"),
    [
        ({}, 8),
        ({"batch_size": 2}, 8),
        ({"batch_size": 2, "world_size": 2}, 8),
        ({"batch_size": 3, "gradient_accumulation_steps": 2}, 6),
    ],
)
def test_the_step_is_sized_after_the_overrides(config, data, options, packs):
    settings = load_config(config, ["global_batch_size=8", "packing=false"])
    reader = SFTReader.from_config(settings, sources=data([chat("q", "a")] * 20), **options)
    assert reader.step_tokens == 2 * packs


def test_a_parse_is_in_the_key_whatever_its_module(model, tokenizer, data):
    rows = data([chat("q", "a")])
    members = {
        "__module__": "erniekit.readers.stages",
        "parse": staticmethod(lambda _: chat("q", "b")),
    }
    assert trained_texts(SFTReader(rows, model), tokenizer) == ["a<|im_end|>"]
    for more in ({}, {"_row_task": SFTReader._row_task}):
        reader = type("Vision", (SFTReader,), members | more)(rows, model)
        assert trained_texts(reader, tokenizer) == ["b<|im_end|>"]


def test_the_fingerprint_knows_which_of_two_known_objects_is_used():
    tables = [{"a": 1}, {"a": 2}]

    class Reader:
        def parse(self):
            return tables, used

    fingerprints = {code_fingerprint([Reader])}
    for used in tables:  # noqa: B007
        fingerprints.add(code_fingerprint([Reader]))
    assert len(fingerprints) == 3
