"""A tiny model that has learned a few rows by heart, so that its answers are known."""

from support import tiny
from support.rows import chat, write_rows

from erniekit import load_config, train

SYSTEM = "Be brief."
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
CALL = {"name": "find", "arguments": {"what": "cat"}}
#: Question -> answer.
KNOWN = {
    "red?": "yes",
    "sat?": "no",
    "sum?": "=1+2 is 3",
    "hi?": "你好, 猫 🐈",
    "form?": '{"pet": "cat", "age": 7}',
}
AGENT = {
    "messages": [
        {"role": "user", "content": "where?"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"function": CALL}]},
        {"role": "tool", "content": "mat"},
        {"role": "assistant", "content": "On the mat."},
    ],
    "tools": [TOOL],
}
ROWS = [
    *(chat(*pair) for pair in KNOWN.items()),
    chat("why?", "<think>\nhm so\n</think>\n\nBecause."),
    AGENT,
]


def teach(folder):
    """The run is `folder/run`. Its base is gone, which a whole model does not need."""
    settings = {
        "model_name_or_path": tiny.write_model(
            folder / "base", hidden=64, max_position_embeddings=4096
        ),
        "train_dataset_path": write_rows(
            folder / "rows.jsonl", [row | {"system": SYSTEM} for row in ROWS]
        ),
        "output_dir": folder / "run",
        "cache_dir": folder / "cache",
    }
    words = ["fine_tuning=Full", "chat_template=chatml", "max_steps=150", "learning_rate=8e-3"]
    train(load_config(None, [*settings.items(), *words, "device=cpu", "max_seq_len=1024"]))
