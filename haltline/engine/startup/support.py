"""Which engine set-ups Haltline can monitor, and what it can read in them."""

from typing import Any

import torch

from haltline.engine.hooks import CACHE_LAYOUTS
from haltline.engine.setup import Taps
from haltline.errors import UnsupportedEngineError


def check_flags(args: Any, rust_frontend: bool) -> None:
    """Refuse the flags that would leave answers unjudged, before anything is loaded."""
    if obstacle := _flag_obstacle(args, rust_frontend):
        raise UnsupportedEngineError(
            f"{obstacle}, so Haltline cannot monitor it. Start without it."
        )


def _flag_obstacle(args: Any, rust_frontend: bool) -> str | None:
    if getattr(args, "grpc", False):
        return "--grpc replaces the Python API server, which holds tokens back"
    if rust_frontend:
        return "VLLM_USE_RUST_FRONTEND replaces the Python API server, which holds tokens back"
    if args.speculative_config or getattr(args, "spec_method", None):
        return (
            "--speculative-config is speculative decoding, which returns several tokens for one "
            "step of the monitor"
        )
    if args.enable_batch_sharded_sampling:
        return (
            "--enable-batch-sharded-sampling never holds a request's whole row of logits in one "
            "worker"
        )
    if args.pipeline_parallel_size > 1:
        return (
            "--pipeline-parallel-size puts the layers and the logits in different workers (tensor "
            "parallelism works)"
        )
    if args.prefill_context_parallel_size > 1 or args.decode_context_parallel_size > 1:
        return "Context parallelism splits a prompt among workers"
    if args.enable_dbo or args.ubatch_size > 1:
        return "--enable-dbo splits a batch while it is being read"
    if args.enable_prompt_embeds:
        return "--enable-prompt-embeds lets clients send prompts that have no tokens to judge"
    if args.kv_sharing_fast_prefill:
        return "--kv-sharing-fast-prefill skips layers for most prompt positions"
    return None


def check_model(config: Any) -> None:
    model = config.model_config
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        raise UnsupportedEngineError(
            f"{model.model} is not run as a decoder that generates token by token, so there is "
            "no margin to monitor. Serve it with vLLM alone."
        )
    if model.skip_tokenizer_init:
        raise UnsupportedEngineError(
            "Haltline needs the tokenizer for its lexicon. Start without --skip-tokenizer-init."
        )
    if config.speculative_config is not None:
        raise UnsupportedEngineError(
            f"{model.model} switches on speculative decoding, which Haltline cannot monitor. "
            "Serve the model that it drafts for."
        )


def check_taps(config: Any, taps: Taps) -> None:
    find_obstacle = attention_obstacle if taps.attention else prefill_obstacle
    if (taps.attention or taps.state_layers) and (obstacle := find_obstacle(config)):
        raise UnsupportedEngineError(
            f"This policy reads the prompt's prefill, which is not possible {obstacle}. Change "
            "that, use --policy margin, or calibrate with the flags that you serve with."
        )


def prefill_obstacle(config: Any) -> str | None:
    """Why neither attention nor hidden states can be read, if so."""
    model = config.model_config
    if model.use_mla or model.is_hybrid or model.is_attention_free:
        return "in a model with latent attention or state-space layers"
    if config.kv_transfer_config is not None:
        return "when a KV connector supplies blocks that this engine did not compute"
    return None


def attention_obstacle(config: Any) -> str | None:
    model, backend = config.model_config, config.attention_config.backend
    if not full_attention_layers(model.hf_text_config):
        return "when every layer has a sliding window or a local chunk"
    if backend is not None and backend.name not in CACHE_LAYOUTS:
        return f"with the {backend.name} backend (FLASH_ATTN and TRITON_ATTN work)"
    if config.compilation_config.cudagraph_mode.mixed_mode().name == "FULL":
        return "when prefills run in full CUDA graphs (FULL_AND_PIECEWISE works)"
    if config.cache_config.cache_dtype not in ("auto", "bfloat16", "float16"):
        return f"with a {config.cache_config.cache_dtype} KV cache (--kv-cache-dtype auto works)"
    if model.uses_alibi or model.hf_text_config.model_type == "gpt_oss":
        return "in a model with ALiBi or attention sinks"
    if config.device_config.device_type == "cpu" and _packs_keys(model.dtype):
        return "with this CPU's packed KV cache (--dtype float32 works on x86)"
    return prefill_obstacle(config)


def full_attention_layers(text_config: Any) -> list[int]:
    layers = range(text_config.num_hidden_layers)
    if kinds := getattr(text_config, "layer_types", None):
        return [layer for layer in layers if kinds[layer] == "full_attention"]
    slides = getattr(text_config, "sliding_window", None)
    return [] if slides and getattr(text_config, "use_sliding_window", True) else list(layers)


def _packs_keys(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and bool(torch.cpu._is_amx_tile_supported())
