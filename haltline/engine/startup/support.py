"""Which engine set-ups Haltline can monitor, and what it can read in them."""

from typing import Any

import torch

from haltline.engine.setup import Taps
from haltline.engine.taps.attention import CACHE_LAYOUTS
from haltline.errors import UnsupportedEngineError

# They carry a prompt's blocks from a prefill instance to a decode instance.
_DISAGGREGATING_CONNECTORS = (
    "MoRIIOConnector",
    "MooncakeConnector",
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
)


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
    if args.enable_batch_sharded_sampling:
        return (
            "--enable-batch-sharded-sampling never holds a request's whole row of logits in one "
            "worker"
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
    if getattr(config.speculative_config, "enable_adaptive_verification", False):
        raise UnsupportedEngineError(
            "With enable_adaptive_verification only the GPU knows which logits are whose, so "
            "Haltline cannot monitor it. Speculate without it."
        )


def check_taps(config: Any, taps: Taps) -> None:
    if taps.state_layers and (obstacle := prefill_obstacle(config)):
        raise UnsupportedEngineError(
            f"This policy reads hidden states, which is not possible {obstacle}. Change that, or "
            "use --policy margin."
        )
    if taps.attention and (obstacle := attention_obstacle(config)):
        raise UnsupportedEngineError(
            f"This policy reads attention, which is not possible {obstacle}. Change that, use "
            "--policy default or --policy margin, or calibrate with the flags that you serve with."
        )


def prefill_obstacle(config: Any) -> str | None:
    """Why neither attention nor hidden states can be read, if so."""
    transfer = config.kv_transfer_config
    if transfer is not None and (
        transfer.kv_role in ("kv_producer", "kv_consumer")
        or any(map(transfer.has_connector, _DISAGGREGATING_CONNECTORS))
    ):
        return (
            "with prefill and decode on separate instances, since the one that answers never "
            "computes the prompt's states"
        )
    is_pipeline = config.parallel_config.pipeline_parallel_size > 1
    if is_pipeline and not getattr(config, "use_v2_model_runner", True):
        return (
            "with pipeline parallelism on the V1 model runner, which does not pass states from "
            "stage to stage (VLLM_USE_V2_MODEL_RUNNER=1 and tensor parallelism work)"
        )
    return None


def attention_obstacle(config: Any) -> str | None:
    """Only the attention probe needs this. No backend is ever chosen for it."""
    model, chosen = config.model_config, config.attention_config.backend
    if obstacle := prefill_obstacle(config):
        return obstacle
    if model.use_mla or model.is_hybrid or model.is_attention_free:
        return "in a model with latent attention or state-space layers"
    if config.kv_transfer_config is not None:
        return "with a KV connector, which might lend the probe's blocks to other requests"
    if config.parallel_config.pipeline_parallel_size > 1:
        return "with pipeline parallelism, where no worker has every layer"
    if not full_attention_layers(model.hf_text_config):
        return "when every layer has a sliding window or a local chunk"
    if chosen is not None and chosen.name not in CACHE_LAYOUTS:
        return f"with the {chosen.name} backend (FLASH_ATTN and TRITON_ATTN work)"
    if chosen is None and not _picks_a_readable_backend(model):
        return (
            "with the backend that vLLM picks for this model and GPU (--attention-backend "
            "TRITON_ATTN works)"
        )
    if config.compilation_config.cudagraph_mode.mixed_mode().name == "FULL":
        return "when prefills run in full CUDA graphs (FULL_AND_PIECEWISE works)"
    if config.cache_config.cache_dtype not in ("auto", "bfloat16", "float16"):
        return f"with a {config.cache_config.cache_dtype} KV cache (--kv-cache-dtype auto works)"
    if model.uses_alibi or model.hf_text_config.model_type == "gpt_oss":
        return "in a model with ALiBi or attention sinks"
    if config.device_config.device_type == "cpu" and _packs_keys(model.dtype):
        return "with this CPU's packed KV cache (--dtype float32 works on x86)"
    return None


def full_attention_layers(text_config: Any) -> list[int]:
    layers = range(text_config.num_hidden_layers)
    if kinds := getattr(text_config, "layer_types", None):
        return [layer for layer in layers if kinds[layer] == "full_attention"]
    slides = getattr(text_config, "sliding_window", None)
    return [] if slides and getattr(text_config, "use_sliding_window", True) else list(layers)


def _picks_a_readable_backend(model: Any) -> bool:
    """Follows vLLM's order of preference, since asking it would start CUDA in this process."""
    from vllm import __version_tuple__
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        return bool(current_platform.is_cpu())
    generation = current_platform.get_device_capability().major
    # From 0.36 FlashInfer can take such a model on any GPU.
    avoids_triton = generation == 9 or __version_tuple__[:2] >= (0, 36)
    return generation != 10 and not (model.is_mm_prefix_lm and avoids_triton)


def _packs_keys(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and bool(torch.cpu._is_amx_tile_supported())
