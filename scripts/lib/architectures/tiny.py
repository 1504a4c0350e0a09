"""Builds a tiny model of any family in transformers, from that family's default configuration."""

import copy
import dataclasses
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY = 264
MOST_PARAMETERS = 40_000_000

_NAMES_BY_VALUE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    32: """hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim attention_hidden_size lru_width
        intermediate_size ffn_dim d_ff dff d_inner n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff
        intermediate_size_mlp dense_intermediate_size word_embed_proj_dim input_embedding_size output_embedding_size
        feed_forward_size mlp_intermediate_size""",
    16: """head_dim d_head dim_head kv_channels v_head_dim global_head_dim swa_head_dim swa_v_head_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank index_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim attention_head_size""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size
        mamba_chunk_size hidden_size_per_layer_input laurel_rank sliding_window window_size attention_window_size""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads""",
    2: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_kv_heads swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads
        linear_num_value_heads linear_num_heads index_n_heads num_experts_per_tok moe_k moe_topk top_k_experts o_groups
        num_decoder_attention_heads num_encoder_attention_heads eos_token_id
        num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_decoder_layers
        num_encoder_layers""",
    1: "decoder_start_token_id n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    0.2: "initializer_range init_std",
    0.1: "z_loss_coefficient router_aux_loss_coef",
}
_SIZES = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}

_TWO_KINDS = ["linear_attention", "full_attention"]
_BLT_PART = {"hidden_size_global": 32}
_CHANGES: dict[str, dict] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 32},
    "blt_local_decoder": _BLT_PART,
    "blt_local_encoder": _BLT_PART,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 32}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 64},
    "flint": {"mlp_only_layers": []},
    "gemma3n_text": {"pad_token_id": None},  # Unlike a trained one, a row of zeros has no finite gradient.
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _TWO_KINDS},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 64,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 64,
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "zaya": {"num_experts_per_tok": 1},
}
"""For the families whose sizes depend on each other in ways that the table above does not meet."""


def families() -> list[str]:
    """Return one model type for each class of causal language model. A type for text alone is preferred."""
    by_class: dict[str, str] = {}
    for family in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, key=lambda name: ("_text" not in name, len(name))):
        by_class.setdefault(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family], family)
    return sorted(by_class.values())


def save(family: str, folder: str | Path) -> None:
    """Write a model with seeded weights, without dropout, and with all of its auxiliary losses on."""
    config = _shrink(transformers.CONFIG_MAPPING[family]())
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    net.save_pretrained(folder)
    if type(net.config) is not type(config):  # The model is the text part of a larger one, and is found by that.
        config.save_pretrained(folder)


def _shrink(default: transformers.PreTrainedConfig) -> transformers.PreTrainedConfig:
    changes = copy.deepcopy(_CHANGES.get(default.model_type, {}))
    settings = {}
    for field in dataclasses.fields(default):
        name = field.name
        value = vars(default).get(name)
        if name in changes:
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrink(value)
        elif name in _SIZES and not isinstance(value, list | tuple) and (value or not _is_optional_part(name)):
            settings[name] = _SIZES[name]
        elif name in ("is_decoder", "output_router_logits"):
            settings[name] = True
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            settings[name] = 0.0
        elif name.endswith(("layer_types", "block_type")) and value:
            settings[name] = _one_of_each(value)
    return type(default)(**settings | changes)


def _is_optional_part(name: str) -> bool:
    """Such a size is None or 0 if the model has no such part."""
    return name.endswith(("sliding_window", "_rank", "first_k_dense_replace", "experts", "per_tok"))


def _one_of_each(kinds: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(kinds))
    return [distinct[0], distinct[-1]]
