#!/usr/bin/env bash
# Builds the wheel, installs it without pins in a new venv outside the checkout, and trains,
# predicts, serves and runs a sample of the tests with it. That venv has NumPy 2 and transformers 5,
# and no PaddleNLP. PYTHON names its interpreter.
# An argument replaces the wheel, as in: tools/check_wheel.sh "git+file://localhost$PWD"
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap '[ -z "${server:-}" ] || kill "$server" || true; rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv venv
if [ $# -eq 0 ]; then
  # Build from a copy, so that no stale build/ folder can leak into the wheel.
  mkdir source
  cp -R "$checkout"/{erniekit,configs,examples,setup.cfg,setup.py,pyproject.toml,README.md,LICENSE} source
  rm -f source/erniekit/ops/cpu/*.so
  venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
  set -- "file://$(echo "$scratch"/dist/*.whl)"
fi
venv/bin/pip install --quiet "erniekit-readers[cpu] @ $1" "transformers>=5" "numpy>=2" pytest
venv/bin/pip check
venv/bin/python -c 'import importlib.util as u, transformers; assert not u.find_spec("paddlenlp")'
test -f venv/lib/*/site-packages/erniekit/py.typed
diff -r --exclude __pycache__ "$checkout/erniekit/ui" venv/lib/*/site-packages/erniekit/ui

# From a copy, so that they import the wheel and not the checkout.
cp -R "$checkout"/{tests,pyproject.toml} .
venv/bin/python -m pytest -q -m "not slow" -k "not paddlenlp" tests/readers/test_state.py tests/ops/cpu \
  tests/checkpoint/test_{paddle_lora,peft}.py tests/models/test_families.py tests/stored_formats \
  tests/training/test_{initial_adapter,resume}.py \
  tests/test_hub.py::test_a_cached_model_is_found_without_the_files_that_it_does_not_need

export ERNIEKIT_CACHE=$scratch/cache
venv/bin/erniekit init project
cd project
../venv/bin/erniekit check configs/sft.yaml chat_template=chatml --html page.html
../venv/bin/erniekit train configs/sft.yaml --device cpu
test -f output/sft/model/model.safetensors
test -f output/sft/report.html
../venv/bin/erniekit predict output/sft examples/data/tickets-eval.jsonl --output answers.xlsx

../venv/bin/erniekit serve output/sft --port 0 > serve.log 2>&1 &
server=$!
until address=$(grep -m 1 -o 'http://127.0.0.1:[0-9]*' serve.log); do
  kill -0 "$server" || { cat serve.log; exit 1; }
  sleep 1
done
../venv/bin/python - "$address" <<'END'
import json, sys, urllib.request

with open("examples/data/tickets-eval.jsonl") as rows:
    *messages, expected = json.loads(next(rows))["messages"]
request = json.dumps({"messages": messages, "max_tokens": 48}).encode()
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
with direct.open(f"{sys.argv[1]}/v1/chat/completions", request, 300) as reply:
    print(ticket := json.load(reply)["choices"][0]["message"]["content"])
assert json.loads(ticket).keys() == json.loads(expected["content"]).keys()
END
