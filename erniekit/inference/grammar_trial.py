"""Compile a grammar in a process of its own, before the engine's process does.

A long chain of `$ref` overflows the stack of `llguidance`, and a short regular expression can keep
it busy for minutes. Neither can be caught or stopped within the process.

This file is also that process's script, so it imports nothing of erniekit.
"""

import resource
import subprocess
import sys

import llguidance

#: For the trial, in CPU time, so that a busy machine refuses no more than an idle one.
MAX_SECONDS = 1
_MAX_BYTES = 2 << 30
_TRIED_BYTES = 3
#: Less than any thread of the engine has.
_STACK_BYTES = 1 << 20


def new_matcher(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    return llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


def find_problem(grammar: str) -> str | None:
    """Return why the grammar cannot be used, or None if it can."""
    trial = subprocess.run(
        [sys.executable, __file__],
        input=grammar.encode(),
        capture_output=True,
        check=False,
        start_new_session=True,  # Ctrl-C would end it too, which looks like a refusal.
    )
    if trial.returncode:
        return "It is too complex or too deeply nested to be compiled"
    return trial.stdout.decode(errors="replace") or None


def _run_trial() -> None:
    limits = {
        resource.RLIMIT_CPU: MAX_SECONDS,
        resource.RLIMIT_DATA: _MAX_BYTES,
        resource.RLIMIT_STACK: _STACK_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    matcher = new_matcher(llguidance.LLTokenizer("byte"), sys.stdin.buffer.read().decode())
    for _ in range(_TRIED_BYTES):  # Some limits show only within an object.
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        allowed = [byte for byte in b'{["' + bytes(range(256)) if mask >> byte & 1]
        if not allowed or not matcher.consume_token(allowed[0]) or matcher.is_stopped():
            break
    sys.stdout.buffer.write(matcher.get_error().encode())


if __name__ == "__main__":
    _run_trial()
