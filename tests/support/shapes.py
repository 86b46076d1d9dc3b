"""One talk in each well-known shape of row. The rows are made here, after the public layouts."""

import json
from typing import NamedTuple

from support.rows import chat


class Talk(NamedTuple):
    system: str
    first_question: str
    first_answer: str
    question: str
    answer: str
    #: The worse answer, or what a tool replies.
    other: str
    argument: str

    @property
    def turns(self):
        return self[1:5]

    @property
    def messages(self):
        return chat(*self.turns, system=self.system)["messages"]


SCHEMA = {
    "type": "object",
    "properties": {"item": {"type": "string", "description": "Which."}},
    "required": ["item"],
}
FUNCTION = {"name": "stock", "description": "Counts.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def sharegpt(*turns, **more):
    return {"conversations": [{"from": role, "value": text} for role, text in turns], **more}


def _moss(question, answer):
    return {
        "Human": f"<|Human|>: {question}<eoh>\n",
        "Inner Thoughts": "<|Inner Thoughts|>: None<eot>\n",
        "Commands": "<|Commands|>: None<eoc>\n",
        "Tool Responses": "<|Results|>: None<eor>\n",
        "MOSS": f"<|MOSS|>: {answer}<eom>\n",
    }


def chats(t):
    """A system prompt and two exchanges. The first shape is the one that the others must equal."""
    history, roles = [list(t.turns[:2])], ("user", "model", "user", "model")
    return {
        "openai": {"messages": t.messages},
        "sharegpt": sharegpt(*zip(("human", "gpt", "human", "gpt"), t.turns), system=t.system),
        "erniekit_vl": {
            "is_system": 1,
            "text_info": [
                {"text": text, "tag": tag}
                for text, tag in zip((t.system, "-", *t.turns), ("mask", "no_mask") * 3)
            ],
        },
        "paddlenlp": {
            "src": [*t.turns[::2]],
            "tgt": [*t.turns[1::2]],
            "context": {"system": t.system},
        },
        "alpaca": {
            "instruction": t.question,
            "output": t.answer,
            "history": history,
            "system": t.system,
        },
        "dolly": {
            "instruction": t.question,
            "context": "",
            "response": t.answer,
            "history": history,
            "system": t.system,
        },
        "orca": {
            "system_prompt": t.system,
            "question": t.question,
            "response": t.answer,
            "history": history,
        },
        "firefly": {
            "input": t.question,
            "target": t.answer,
            "history": history,
            "system": t.system,
        },
        "firefly's turns": {
            "system": t.system,
            "conversation": [{"human": q, "assistant": a} for q, a in (t.turns[:2], t.turns[2:])],
        },
        "qianfan": {
            "conversation": [
                {"system": t.system, "prompt": t.first_question, "response": [[t.first_answer]]},
                {"prompt": t.question, "response": [[t.answer]]},
            ]
        },
        "lmsys": {"conversation": t.messages},
        "moss": {
            "meta_instruction": t.system,
            "chat": {"turn_1": _moss(*t.turns[:2]), "turn_2": _moss(*t.turns[2:])},
        },
        "ultrachat": {"data": list(t.turns), "system": t.system},
        "gemini": {
            "systemInstruction": {"role": "system", "parts": [{"text": t.system}]},
            "contents": [{"role": r, "parts": [{"text": text}]} for r, text in zip(roles, t.turns)],
        },
        "bedrock": {
            "system": [{"text": t.system}],
            "messages": [turn(m["role"], [{"text": m["content"]}]) for m in t.messages[1:]],
        },
    }


def agents(t):
    """A question, words with a call, the tool's reply, and the answer."""
    arguments, words = {"item": t.argument}, t.first_answer
    call = {"name": "stock", "arguments": arguments}
    asked, answered = turn("user", t.question), turn("assistant", t.answer)
    replied, tagged = turn("tool", t.other), f"<tool_call>\n{json.dumps(call)}\n</tool_call>"

    def row(*messages, **more):
        return {"messages": [asked, *messages, answered], **(more or {"tools": TOOLS})}

    def parts(role, *given):
        return {"role": role, "parts": list(given)}

    as_text = call | {"arguments": json.dumps(arguments)}
    return {
        "openai": row(
            turn("assistant", words, tool_calls=[{"type": "function", "function": call}]), replied
        ),
        "functions": row(
            turn("assistant", words, function_call=as_text),
            turn("function", t.other),
            functions=[FUNCTION],
        ),
        "responses": row(
            turn("assistant", words),
            {"type": "function_call", **as_text},
            {"type": "function_call_output", "output": t.other},
        ),
        "langchain": row(
            turn("ai", words, tool_calls=[{"name": "stock", "args": arguments}]), replied
        ),
        "swift": row(
            turn("assistant", words),
            turn("tool_call", json.dumps(call)),
            turn("tool_response", t.other),
            tools=json.dumps(TOOLS),
        ),
        "tagged": row(turn("assistant", f"{words}\n{tagged}"), replied),
        "llama-factory": sharegpt(
            *(("human", t.question), ("function_call", words + tagged)),
            *(("observation", t.other), ("gpt", t.answer)),
            tools=json.dumps([FUNCTION]),
        ),
        "anthropic": row(
            turn(
                "assistant",
                [
                    {"type": "text", "text": words},
                    {"type": "tool_use", "name": "stock", "input": arguments},
                ],
            ),
            turn("user", [{"type": "tool_result", "content": t.other}]),
            tools=[{"name": "stock", "description": "Counts.", "input_schema": SCHEMA}],
        ),
        "bedrock": row(
            turn(
                "assistant", [{"text": words}, {"toolUse": {"name": "stock", "input": arguments}}]
            ),
            turn("user", [{"toolResult": {"content": [{"text": t.other}]}}]),
            toolConfig={
                "tools": [
                    {
                        "toolSpec": {
                            "name": "stock",
                            "description": "Counts.",
                            "inputSchema": {"json": SCHEMA},
                        }
                    }
                ]
            },
        ),
        "gemini": {
            "tools": [{"functionDeclarations": [FUNCTION]}],
            "contents": [
                parts("user", {"text": t.question}),
                parts(
                    "model", {"text": words}, {"functionCall": {"name": "stock", "args": arguments}}
                ),
                parts("user", {"functionResponse": {"response": t.other}}),
                parts("model", {"text": t.answer}),
            ],
        },
    }


def thinkers(t):
    """A question, and an answer whose reasoning is `other`."""

    def row(content, **more):
        return {"messages": [turn("user", t.question), turn("assistant", content, **more)]}

    return {
        "field": row(t.answer, reasoning_content=t.other),
        "inline": row(f"<think>\n{t.other}\n</think>\n\n{t.answer}"),
        "closed only": row(f"{t.other}\n</think>\n\n{t.answer}"),
        "closed in its line": row(f"{t.other}</think>{t.answer}"),
        "tags in the field": row(t.answer, reasoning_content=f"<think>\n{t.other}\n</think>"),
        "closed only, in both": row(f"{t.other}\n</think>\n\n{t.answer}", reasoning=t.other),
        "doubled": row(f"<think>\n<think>\n{t.other}\n</think>\n</think>\n\n{t.answer}"),
        "after an empty one": row(f"<think>\n\n</think>\n\n<think>{t.other}</think>{t.answer}"),
        "in both": row(f"<think>{t.other}</think>{t.answer}", reasoning=t.other),
        "parts": row(
            [{"type": "thinking", "thinking": t.other}, {"type": "text", "text": t.answer}]
        ),
        "gemini": row([{"text": t.other, "thought": True}, {"text": t.answer}]),
    }


def preferences(t):
    """Two questions, and a better and a worse answer to the second."""
    prompt, good, bad = (
        t.messages[1:-1],
        [turn("assistant", t.answer)],
        [turn("assistant", t.other)],
    )
    talk = "\n\nHuman: {}\n\nAssistant: {}\n\nHuman: {}\n\nAssistant:".format(*t.turns)
    earlier = {"prompt": t.first_question, "response": t.first_answer}
    sides = {"chosen": t.answer, "rejected": t.other}
    return {
        "trl": {"prompt": prompt, "chosen": good, "rejected": bad},
        "ultrafeedback": {
            "prompt": t.first_question,
            "chosen": prompt + good,
            "rejected": prompt + bad,
            "messages": prompt + good,
        },
        "hh": {"chosen": f"{talk} {t.answer}", "rejected": f"{talk} {t.other}"},
        "hh's copies": {"prompt": talk, "chosen": f" {t.answer}", "rejected": f" {t.other}"},
        "openai": {
            "input": {"messages": prompt, "tools": []},
            "preferred_output": good,
            "non_preferred_output": bad,
        },
        "swift": {"messages": prompt + good, "rejected_response": t.other},
        "swift's messages": {"messages": prompt + good, "rejected_messages": prompt + bad},
        "orca": {"input": t.question, "history": [list(t.turns[:2])], **sides},
        "qianfan": {"conversation": [earlier, {"prompt": t.question, **sides}]},
        "erniekit": {
            "src": [*t.turns[::2]],
            "tgt": [t.first_answer],
            "response": [[t.other], [t.answer]],
            "sort": [0, 1],
        },
    }
