#!/bin/sh
# Evaluates a served model with lm-eval (`pip install 'lm-eval[api]' transformers`).
#
#   examples/evaluation/run.sh HuggingFaceTB/SmolLM2-360M-Instruct
#
# lm-eval tokenizes for itself, so for a local model set TOKENIZER to its folder. Further arguments go to lm-eval.
set -eu
model=${1:?name a model that the cluster serves}
shift
url=${RINGLET_URL:-http://127.0.0.1:7464}
cd "$(dirname "$0")"
OPENAI_API_KEY=${RINGLET_API_KEY:-unused} exec lm_eval --model local-completions \
    --model_args "model=$model,tokenizer=${TOKENIZER:-$model},base_url=$url/v1/completions" \
    --include_path . --tasks everyday --batch_size 8 "$@"
