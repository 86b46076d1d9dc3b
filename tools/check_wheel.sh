#!/usr/bin/env bash
# Builds the wheel, installs it without pins in a new venv outside the checkout, and trains with it.
# An argument replaces the wheel, as in: tools/check_wheel.sh "git+file://localhost$PWD"
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
if [ $# -eq 0 ]; then
  # Build from a copy, so that no stale build/ folder can leak into the wheel.
  mkdir source
  cp -R "$checkout"/{erniekit,configs,examples,setup.cfg,pyproject.toml,README.md,LICENSE} source
  venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
  set -- "file://$(echo "$scratch"/dist/*.whl)"
fi
venv/bin/pip install --quiet "erniekit-readers[cpu] @ $1"
test -f venv/lib/*/site-packages/erniekit/py.typed

export ERNIEKIT_CACHE=$scratch/cache
venv/bin/erniekit init project
cd project
../venv/bin/erniekit check configs/sft.yaml chat_template=chatml --html page.html
../venv/bin/erniekit train configs/sft.yaml --device cpu
test -f output/sft/model/model.safetensors
test -f output/sft/report.html
../venv/bin/erniekit predict output/sft examples/data/tickets-eval.jsonl --output answers.xlsx
../venv/bin/python -c 'import erniekit.serving.server, erniekit.serving.app'
