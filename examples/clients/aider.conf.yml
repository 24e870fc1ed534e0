# `openai/` chooses aider's client. What follows it is a name from `ringlet models`.
model: openai/HuggingFaceTB/SmolLM2-1.7B-Instruct
openai-api-base: http://127.0.0.1:7464/v1
# On the node's own machine any token will do. Elsewhere, use the one from `ringlet key --api`.
openai-api-key: unused

# Small models can rewrite a file, but seldom write a diff that applies.
edit-format: whole
# The map of the repository leads every prompt. While it stays the same, the prefix cache holds it.
map-refresh: manual
show-model-warnings: false
