"""Each field that a client or another server knows is honoured, harmless, or refused by name."""

import dataclasses
from typing import Annotated, Literal, get_args, get_origin

import ollama
import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_tokens_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from pydantic import AliasChoices, BaseModel
from typing_extensions import get_type_hints, is_typeddict

from cluster.api import helm, openllm, tokens
from cluster.api.anthropic.bodies import CountBody, MessagesBody
from cluster.api.body import parse
from cluster.api.encoding import dumps
from cluster.api.fields import Fields
from cluster.api.ollama import bodies as ollama_bodies
from cluster.api.openai.bodies import ChatBody, CompletionBody, EmbeddingsBody
from cluster.api.responses.bodies import ResponsesBody
from cluster.protocol.errors import InvalidRequest

# The fields that pass unread, by our class and by the reason. Those of "*" may be in any object.
HARMLESS = {
    "*": {
        "every prompt is cached": "cache_control prompt_cache_breakpoint prompt_cache_key prompt_cache_options"
        " prompt_cache_retention",
        "it is for accounts, billing and scheduling": "access_programs billing_policy diagnostics inference_geo"
        " metadata safety_identifier service_tier speed user user_profile_id workspace_id",
        "it is about tools that run at the server, which are refused": "allowed_callers async caller",
        "it pads chunks": "include_obfuscation",
        "it is a hint": "verbosity",
    },
    "ChatBody": {"it only saves time": "prediction", "nothing is stored": "store"},
    "NamedSchema": {
        "a schema is not shown to the model": "name description",
        "it is always enforced": "strict",
    },
    "ResponsesBody": {
        "nothing is stored on disk": "storage_routing background_options",
        "a prompt beyond the context gets an error": "truncation context_management",
        "it is about what is refused": "image max_tool_calls",
        "it pads chunks": "stream_options",
    },
    "CacheOptions": {"every prompt is cached": "comparison_response_id mode ttl"},
    "ReasoningSettings": {"it is a hint": "mode", "the template chooses the reasoning to keep": "context"},
    "MessageItem": {"it describes an earlier reply": "id status phase"},
    "TextPart": {"it describes an earlier reply": "annotations citations logprobs"},
    "ReasoningItem": {"it describes an earlier reply": "id status encrypted_content"},
    "CallItem": {"it describes an earlier reply": "id status"},
    "ResultItem": {"it describes an earlier reply": "id status"},
    "LocalShellCall": {"it describes an earlier reply": "status"},
    "LocalShellResult": {"it describes an earlier reply": "status"},
    "ShellCall": {"it describes an earlier reply": "id status environment"},
    "ShellResult": {"it describes an earlier reply": "id status max_output_length"},
    "PatchCall": {"it describes an earlier reply": "id status"},
    "PatchResult": {"it describes an earlier reply": "id"},
    "FlatFunction": {"every tool is shown": "defer_loading", "the model sees the result": "output_schema"},
    "CustomTool": {"every tool is shown": "defer_loading"},
    "CountBody": {
        "it is a header": "betas",
        "a prompt beyond the context gets an error": "context_management",
    },
    "MessagesBody": {
        "it is a header": "betas",
        "a prompt beyond the context gets an error": "context_management",
        "no request is declined or timed out": "fallbacks fallback_credit_token server_timeout_minutes",
    },
    "OutputConfig": {"it is a hint": "task_budget"},
    "Thinking": {"it is a hint": "budget_tokens", "thinking is not signed": "block_binding"},
    "ThinkingBlock": {"thinking is not signed": "signature data"},
    "ImageUrl": {"it is a hint": "detail"},
    "ImagePart": {"it is a hint": "detail", "an image with no data is refused": "file_id"},
    "ImageSource": {
        "a file's bytes say its type": "media_type",
        "an image with no data is refused": "file_id",
    },
    "TextBlock": {"it describes an earlier reply": "citations"},
    "DocumentBlock": {"a reply need not cite": "citations"},
    "SearchResultBlock": {"a reply need not cite": "citations"},
    "ClientTool": {"arguments always stream": "eager_input_streaming"},
    "ModelOptions": {
        "the cluster settles it": "numa num_ctx num_batch num_gpu main_gpu low_vram logits_all vocab_only use_mmap"
        " use_mlock embedding_only num_thread draft_num_predict",
        "a prompt is never cut": "num_keep",
        "it tunes what is refused": "mirostat_tau mirostat_eta",
        "Ollama has dropped it": "penalize_newline f16_kv",
    },
    "OllamaChatBody": {"an answer ends with the context": "shift"},
    "GenerateBody": {"an answer ends with the context": "shift"},
    "EmbedBody": {"the cluster settles it": "options"},
    "OldEmbedBody": {"the cluster settles it": "options"},
    "PullBody": {"no registry of Ollama's is asked": "insecure"},
}
OPAQUE = {"WebSearch"}  # it is left out whole

# The other sources' fields. Those after the bar pass unread: they tune what is refused, or ask for timings, caching
# or scheduling, or are the other server's own plumbing.
LLAMA_SERVER = """
adaptive_target chat_parser dry_multiplier dynatemp_range echo frequency_penalty generation_prompt grammar ignore_eos
json_schema logit_bias logprobs lora max_completion_tokens max_tokens min_keep min_p mirostat n n_cmpl n_indent
n_predict n_probs post_sampling_probs presence_penalty reasoning_budget_tokens repeat_last_n repeat_penalty
response_fields samplers seed stop stream stream_options t_max_predict_ms temperature top_k top_n_sigma top_p typical_p
xtc_probability | adaptive_decay backend_sampling cache_prompt chat_format dry_allowed_length dry_base
dry_penalty_last_n dry_sequence_breakers dynatemp_exponent grammar_lazy grammar_triggers mirostat_eta mirostat_tau
n_cache_reuse n_discard n_keep parse_tool_calls preserved_tokens reasoning_budget_end_tags reasoning_budget_message
reasoning_budget_start_tag reasoning_control reasoning_format return_progress return_tokens sse_ping_interval
timings_per_token verbose xtc_threshold
"""
VLLM = """
add_special_tokens allowed_token_ids bad_words echo ignore_eos include_stop_str_in_output length_penalty
logprob_token_ids min_p min_tokens prompt_embeds prompt_logprobs repetition_detection repetition_penalty
response_format return_prompt_text return_token_ids return_tokens_as_token_ids skip_special_tokens stop_token_ids
structured_outputs thinking_token_budget top_k truncate_prompt_tokens use_beam_search vllm_xargs watermarking |
cache_salt ec_transfer_params kv_transfer_params media_io_kwargs mm_processor_kwargs priority request_id
return_mm_kwargs return_token_offsets routed_experts_prompt_start session_id spaces_between_special_tokens
stream_interval truncation_side
"""
VLLM_CHAT = """
add_generation_prompt chat_template chat_template_kwargs continue_final_message documents include_reasoning |
"""
VLLM_EMBEDDINGS = """
add_special_tokens embed_dtype endianness messages normalize truncate_prompt_tokens use_activation | cache_salt
mm_processor_kwargs priority request_id
"""
OPENLLM = """
bad_words_ids begin_suppress_tokens best_of encoder_no_repeat_ngram_size encoder_repetition_penalty epsilon_cutoff
eta_cutoff exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_decoder_ids forced_eos_token_id
frequency_penalty ignore_eos length_penalty logprobs max_new_tokens max_time min_length min_new_tokens n
no_repeat_ngram_size num_beam_groups num_beams num_return_sequences penalty_alpha presence_penalty prompt_logprobs
repetition_penalty skip_special_tokens suppress_tokens temperature top_k top_p typical_p use_beam_search | bos_token_id
decoder_start_token_id diversity_penalty early_stopping eos_token_id output_attentions output_hidden_states
output_scores pad_token_id remove_invalid_values renormalize_logits use_cache
"""
HELM = "prompt temperature num_return_sequences max_new_tokens top_p echo_prompt top_k_per_token stop_sequences |"

LEAST = {
    ChatBody: {"messages": [{"role": "user", "content": "hi"}]},
    CompletionBody: {"prompt": "hi"},
    EmbeddingsBody: {"input": "hi"},
    ResponsesBody: {"input": "hi"},
    MessagesBody: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1},
    CountBody: {"messages": [{"role": "user", "content": "hi"}]},
    ollama_bodies.OllamaChatBody: {},
    ollama_bodies.GenerateBody: {},
    ollama_bodies.ModelOptions: {},
    helm.ProcessBody: {"prompt": "hi"},
    tokens.TokenizeBody: {"text": "hi"},
    helm.DecodeBody: {"tokens": []},
    openllm.OpenLLMBody: {},
    openllm.OpenLLMConfig: {},
}


def is_object(kind):
    return is_typeddict(kind) or (isinstance(kind, type) and issubclass(kind, BaseModel))


def objects_in(annotation):
    """The types of the objects that a field may hold, through its lists and unions."""
    if is_object(annotation):
        return [annotation]
    arguments = get_args(annotation)
    if get_origin(annotation) is Annotated:
        arguments = arguments[:1]
    return [found for argument in arguments for found in objects_in(argument)]


def fields_of(kind):
    """Maps each name on the wire to its type."""
    if is_typeddict(kind):
        return get_type_hints(kind)
    found = {}
    for name, field in kind.model_fields.items():
        alias = field.validation_alias or name
        found |= dict.fromkeys(
            alias.choices if isinstance(alias, AliasChoices) else [alias], field.annotation
        )
    return found


def literals_in(annotation):
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {value for argument in get_args(annotation) for value in literals_in(argument)}


def takes(ours, theirs):
    """Says whether our class reads their kind of object. Where none does, the error names its `type`."""
    our_tags = literals_in(fields_of(ours).get("type"))
    their_tags = literals_in(fields_of(theirs).get("type"))
    return not our_tags or not their_tags or not our_tags.isdisjoint(their_tags)


def harmless(ours):
    reasons = [*HARMLESS["*"].values(), *HARMLESS.get(ours.__name__, {}).values()]
    return set(" ".join(reasons).split())


@dataclasses.dataclass
class Walk:
    unclassed: set = dataclasses.field(default_factory=set)
    pairs: set = dataclasses.field(default_factory=set)

    def compare(self, theirs, ours):
        if (theirs, ours) in self.pairs or ours.__name__ in OPAQUE:
            return self
        self.pairs.add((theirs, ours))
        honoured = fields_of(ours)
        for name, annotation in fields_of(theirs).items():
            if name in honoured:
                self._descend(annotation, honoured[name])
            elif name not in ours.unsupported and name not in harmless(ours):
                self.unclassed.add(f"{ours.__name__}.{name}")
        return self

    def _descend(self, theirs, ours):
        for inner in objects_in(theirs):
            if not is_typeddict(inner) and not inner.__module__.startswith("ollama"):
                continue  # the other clients take their replies' classes too, and send them as the typed dicts
            for candidate in objects_in(ours):
                if takes(candidate, inner):
                    self.compare(inner, candidate)


@pytest.mark.parametrize(
    ("theirs", "ours", "least_objects"),
    [
        (chat_create_params.CompletionCreateParamsStreaming, ChatBody, 20),
        (completion_create_params.CompletionCreateParamsStreaming, CompletionBody, 2),
        (embedding_create_params.EmbeddingCreateParams, EmbeddingsBody, 1),
        (response_create_params.ResponseCreateParamsStreaming, ResponsesBody, 40),
        (message_create_params.MessageCreateParamsStreaming, MessagesBody, 20),
        (beta_create_params.MessageCreateParamsStreaming, MessagesBody, 20),
        (message_count_tokens_params.MessageCountTokensParams, CountBody, 20),
        (beta_count_tokens_params.MessageCountTokensParams, CountBody, 20),
        (ollama._types.ChatRequest, ollama_bodies.OllamaChatBody, 7),
        (ollama._types.GenerateRequest, ollama_bodies.GenerateBody, 2),
        (ollama._types.EmbedRequest, ollama_bodies.EmbedBody, 1),
        (ollama._types.EmbeddingsRequest, ollama_bodies.OldEmbedBody, 1),
        (ollama._types.ShowRequest, ollama_bodies.NameBody, 1),
        (ollama._types.PullRequest, ollama_bodies.PullBody, 1),
        (ollama._types.CopyRequest, ollama_bodies.CopyBody, 1),
    ],
)
def test_every_field_of_the_official_clients_has_a_class(theirs, ours, least_objects):
    walk = Walk().compare(theirs, ours)
    assert sorted(walk.unclassed) == []
    assert len(walk.pairs) >= least_objects, "the walk must reach the nested objects"


def test_the_walk_finds_a_nested_field_that_has_no_class():
    class Options(Fields):
        include_obfuscation: bool

    class Body(CompletionBody):
        stream_options: Options

    walk = Walk().compare(completion_create_params.CompletionCreateParamsStreaming, Body)
    assert walk.unclassed == {"Options.include_usage"}


@pytest.mark.parametrize(
    ("ours", "names"),
    [
        (ChatBody, LLAMA_SERVER),
        (ChatBody, VLLM),
        (ChatBody, VLLM_CHAT),
        (CompletionBody, LLAMA_SERVER),
        (CompletionBody, VLLM),
        (EmbeddingsBody, VLLM_EMBEDDINGS),
        (openllm.OpenLLMConfig, OPENLLM),
        (helm.ProcessBody, HELM),
        (tokens.TokenizeBody, "text truncation max_length | tokenizer encode"),
        (helm.DecodeBody, "tokens clean_up_tokenization_spaces | tokenizer"),
        (ollama_bodies.OllamaChatBody, "_debug_render_only truncate | shift"),
        (ollama_bodies.GenerateBody, "_debug_render_only truncate | shift"),
        (ollama_bodies.ModelOptions, "min_p | draft_num_predict"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_every_field_of_the_other_servers_has_a_class(ours, names):
    read, unread = (set(half.split()) for half in names.split("|"))
    assert read - {*fields_of(ours), *ours.unsupported} == set()
    least = parse(dumps(LEAST[ours]).encode(), ours)
    assert parse(dumps(LEAST[ours] | dict.fromkeys(unread, 1)).encode(), ours) == least


@pytest.mark.parametrize("ours", LEAST)
def test_a_refusal_names_its_field_and_a_neutral_value_passes(ours):
    assert ours.unsupported.keys().isdisjoint(fields_of(ours))
    for name, neutral in ours.unsupported.items():
        for value in (7, "other", [7], {"other": 7}):
            with pytest.raises(InvalidRequest, match=f"`{name}`: not supported") as caught:
                parse(dumps(LEAST[ours] | {name: value}).encode(), ours)
            assert caught.value.param == name
        for value in (None, *(neutral if isinstance(neutral, tuple) else ())):
            assert parse(dumps(LEAST[ours] | {name: value}).encode(), ours) == ours(**LEAST[ours])
