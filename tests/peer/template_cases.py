"""The families' chat templates, with their real tokens, and conversations for each."""

import json
import re
import zlib
from typing import NamedTuple

from support import tiny
from support.running import ROOT


class Template(NamedTuple):
    """What a model's files and card say about its template."""

    #: The tokens on which generation stops, the end token first.
    stops: tuple[str, ...]
    #: The token after an answer, if it is not the end token, and the one after a call.
    stop: str = ""
    call_stop: str = ""
    #: How many calls one answer can have.
    calls: int = 0
    #: The message's key for reasoning. Without one, it goes into the content.
    reasoning_key: str = "reasoning_content"
    #: The variables that switch thinking on.
    thinking: tuple[tuple[str, object], ...] = ()
    #: Tokens that the vocabulary does not mark as special.
    plain: tuple[str, ...] = ()
    #: The text of a template that TRL's wheel lacks.
    source: str = ""


_THINK = ("<think>", "</think>")
_HERMES = (*_THINK, "<tool_call>", "</tool_call>")
_QWEN = Template(("<|im_end|>", "<|endoftext|>"), calls=2, plain=_HERMES)
_GEMMA4 = Template(
    ("<eos>", "<turn|>", "<|tool_response>"),
    "<turn|>",
    "<|tool_response>",
    calls=2,
    thinking=(("enable_thinking", True),),
)
_GLM = Template(
    ("<|endoftext|>", "<|user|>", "<|observation|>"),
    "<|user|>",
    "<|observation|>",
    2,
    plain=_HERMES,
)
_DEEPSEEK_TAGS = ("<｜User｜>", "<｜Assistant｜>", "<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>")
_DEEPSEEK = Template(("<｜end▁of▁sentence｜>",), calls=2, plain=(*_THINK, *_DEEPSEEK_TAGS))
_MISTRAL = Template(("</s>",), calls=2, thinking=(("reasoning_effort", "high"),))
_OLMO3 = Template(("<|endoftext|>", "<|im_end|>"), reasoning_key="")
_PHI3 = Template(("<|endoftext|>", "<|end|>"), "<|end|>", reasoning_key="")
_PHI4_MINI = _PHI3._replace(
    calls=2, plain=("<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>")
)

#: By the name in TRL's wheel, or the model's on the Hub. One of each kind comes first.
TEMPLATES = {
    "gptoss": Template(("<|return|>", "<|endoftext|>", "<|call|>"), "", "<|call|>", 1, "thinking"),
    "gemma4_v10": _GEMMA4,
    "mistral_medium_3_5": _MISTRAL,
    "olmo3_instruct": _OLMO3._replace(calls=2, plain=("<function_calls>", "</function_calls>")),
    "phi4_mini": _PHI4_MINI,
    "glm4moe": _GLM,
    "gemma4": _GEMMA4,
    "ernie_vl": Template(("</s>",), plain=_THINK, source=tiny.ERNIE_VL),
    "ernie_vl_thinking": Template(("</s>",), calls=2, plain=_HERMES, source=tiny.ERNIE_VL_THINKING),
    "deepseekv3_v5": _DEEPSEEK._replace(thinking=(("thinking", True),)),
    "deepseekv3_v4": _DEEPSEEK._replace(reasoning_key=""),
    "deepseekv3": _DEEPSEEK,
    "gemma3": Template(("<eos>", "<end_of_turn>"), "<end_of_turn>", reasoning_key=""),
    "gemma4_v5": _GEMMA4,
    "glm4_7": _GLM,
    "mistral": Template(("</s>",), reasoning_key=""),
    "mistral_large_4": _MISTRAL,
    "olmo3_think": _OLMO3,
    "phi3": _PHI3,
    "phi3_5": _PHI3,
    "phi4": Template(("<|im_end|>",), reasoning_key=""),
    "phi4_mini_reasoning": _PHI4_MINI,
    "qwen2_5_vl": _QWEN._replace(calls=0, reasoning_key=""),
    "qwen3_vl": _QWEN._replace(reasoning_key=""),
    "qwen3_5_think": _QWEN,
    "qwen3_5_nothink": _QWEN._replace(thinking=(("enable_thinking", True),)),
    "allenai/OLMo-2-0425-1B-Instruct": Template(("<|endoftext|>",), reasoning_key=""),
    "HuggingFaceTB/SmolLM3-3B": Template(("<|im_end|>",), calls=2, reasoning_key=""),
}

_SCHEMA = {"type": "object", "properties": {"what": {"type": "string", "description": "A pet."}}}
TOOLS = [
    {"type": "function", "function": {"name": "find", "description": "D.", "parameters": _SCHEMA}}
]
CALLS = [
    {"name": "find", "arguments": {"sizes": [1.5, {"old": True}], "what": 'a "cat", 猫'}},
    {"name": "wait", "arguments": {}},
]
_TAG = re.compile(r"<[|｜][^<>\s']+>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")
#: Tokens that a template puts together from parts, or that only its model writes.
_UNSPELLED = {"phi4_mini": ("<|user|>", "<|system|>"), "gptoss": ("<|constrain|>",)}


def write_tokenizer(folder, name):
    """A tiny tokenizer with that template and its tokens. A model on the Hub has its own."""
    if "/" in name:
        return name
    template = TEMPLATES[name]
    file = ROOT / f".venv/templates/trl/chat_templates/{name}.jinja"
    source, (end, *_) = template.source or file.read_text(), template.stops
    tags = {"<s>", *template.stops, *_TAG.findall(source), *_UNSPELLED.get(name, ())}
    specials = sorted(tags - {*template.plain})
    tiny.write_tokenizer(folder, source, specials, template.plain, eos_token=end, bos_token="<s>")
    stop_ids = [*map(tiny.load_tokenizer(folder).token_to_id, template.stops)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    return folder


def rows(name):
    """Several turns, and each number of calls with their replies, without reasoning and with it."""
    question = {"role": "user", "content": "the cat?"}
    for reasons in (False, True):

        def answer(content, thought, reasons=reasons, **fields):
            reasoning = {"reasoning_content": thought} if reasons else {}
            return {"role": "assistant", "content": content, **reasoning, **fields}

        last = answer("Two dogs.", "Then\n\nthat.")
        yield {"messages": [question, answer("One\ndog.", "First <this>."), question, last]}
        for count in range(1, TEMPLATES[name].calls + 1):
            calls = [
                {"type": "function", "id": f"call0000{number}", "function": call}
                for number, call in enumerate(CALLS[:count])
            ]
            replies = [{"role": "tool", "content": "here", "tool_call_id": c["id"]} for c in calls]
            messages = [question, answer("", "Look it up.", tool_calls=calls), *replies, last]
            # DeepSeek's templates list no tools.
            yield {"messages": messages, "tools": None if "deepseek" in name else TOOLS}


def turns(name):
    """Each answer with its history, tools and variables, as `transformers` must be given them."""
    for row in rows(name):
        messages, tools = [_as_documented(name, m) for m in row["messages"]], row.get("tools")
        if tools and name.startswith("phi4_mini"):
            listing = json.dumps([tool["function"] for tool in tools])
            messages, tools = [{"role": "system", "content": "", "tools": listing}, *messages], None
        reasons = "reasoning_content" in row["messages"][-1]
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                yield messages[: number + 1], tools, dict(TEMPLATES[name].thinking * reasons)


def _as_documented(name, message):
    message = dict(message)
    if reasoning := message.pop("reasoning_content", None):
        if key := TEMPLATES[name].reasoning_key:
            message[key] = reasoning
        else:
            message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if calls and name.startswith("phi4_mini"):
        message["content"] += f"<|tool_call|>{_json(calls)}<|/tool_call|>"
    elif calls and "SmolLM3" in name:
        message["content"] += "\n".join(f"<tool_call>\n{_json(c)}\n</tool_call>" for c in calls)
    elif calls and "deepseek" in name:
        message["tool_calls"] = [
            {"type": "function", "function": call | {"arguments": _json(call["arguments"])}}
            for call in calls
        ]
    return message


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def digest(value):
    """A golden holds these in the place of prompts, which are long and are others' text."""
    return f"{zlib.crc32(json.dumps(value).encode()):08x}"
