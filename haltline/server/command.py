"""`haltline serve`: check everything that can be checked, then start vLLM's server."""

import argparse
import asyncio
import gc
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from haltline.bundle.control_file import ControlFile, checked_notice
from haltline.bundle.identity import check_model
from haltline.bundle.margin_options import has_margin_arguments, lexicon_from, rule_from, top_k_from
from haltline.bundle.policies import LivePolicy
from haltline.bundle.store import DEFAULT_MODEL, Bundle, bundle_folder, load_bundle, shipped_bundle
from haltline.engine.setup import EngineSetup, Taps
from haltline.engine.startup import launch
from haltline.engine.startup.model import ServedModel
from haltline.engine.startup.support import attention_obstacle, check_taps, prefill_obstacle
from haltline.errors import BundleError, HaltlineError, InputError
from haltline.monitor.decision import TOP_LEVEL
from haltline.server.access import digest_of
from haltline.server.control import Control
from haltline.server.limits import Limits
from haltline.server.middleware import Haltline
from haltline.server.options import OPERATOR_KEY
from haltline.server.settings import Settings
from haltline.server.telemetry.decision_log import DecisionLog

logger = logging.getLogger(__name__)

_VLLM_DEFAULTS = {
    "shutdown_timeout": 30,
    "max_num_queued_reqs": 4096,
    "sse_keep_alive_interval": 15,
}


def serve(options: argparse.Namespace, flags: Sequence[str]) -> None:
    launch.exit_on_signals()
    bundle = load_bundle(options.bundle) if options.bundle else _bundle_of(options.control)
    if options.log_text and not options.decision_log:
        raise InputError("--log-text needs --decision-log.")
    if options.decision_log:
        DecisionLog(options.decision_log, options.log_text, lambda _: None).close()
    args = launch.parse_flags(options.model, flags, DEFAULT_MODEL, **_VLLM_DEFAULTS)
    # A margin of the operator's own, in shadow mode, has no use for the shipped thresholds.
    observing = options.mode == "shadow" and has_margin_arguments(options)
    folder = None if observing else shipped_bundle(args.model)
    folder = bundle_folder(options.bundle) if options.bundle else folder
    if folder is not None and bundle is None:
        bundle = load_bundle(folder)
    if bundle is not None:
        launch.pin_revision(args, bundle.manifest.model)
    options.api_key = _keys("--api-key", args.api_key, "VLLM_API_KEY")
    options.operator_key = _keys("--operator-key", options.operator_key, OPERATOR_KEY)
    options.score_api_key = _keys("--score-api-key", options.score_api_key)
    policy = _policy(options, args, bundle)
    settings = _checked_settings(options, args, policy, folder)
    # The checks loaded a tokenizer of their own, and vLLM freezes the heap when it starts.
    gc.collect()
    if settings.control is not None:
        Control(settings, settings.control).load()

    launch.attach_setup(args, settings.setup)
    # Haltline checks the keys, on every path. vLLM's check would turn away the scoring key.
    args.api_key = None
    os.environ.pop("VLLM_API_KEY", None)
    # vLLM's own keep-alives cover two routes, and stop while a tool call is held.
    args.sse_keep_alive_interval = 0
    args.haltline = settings
    args.middleware = [*args.middleware, f"{Haltline.__module__}.{Haltline.__name__}"]
    launch.run_server(args)
    if Haltline.engine_died:
        raise HaltlineError("vLLM's engine died. Its log above has the cause.")


def _bundle_of(control: Path | None) -> Bundle | None:
    if control is None or (folder := (file := ControlFile.read(control)).bundle_folder) is None:
        return None
    try:
        return load_bundle(folder)
    except BundleError as error:
        raise file.fault(("bundle",), str(error)) from error


def _keys(flag: str, given: list[str] | None, variable: str = "") -> list[str]:
    keys = given or ([os.environ[variable]] if variable in os.environ else [])
    # Most likely a shell variable or a secret that was never set.
    if not all(key and key.strip() for key in keys):
        raise InputError(f"{flag if given else variable} is empty. Give a key, or leave it out.")
    return keys


def _policy(options: argparse.Namespace, args: Any, bundle: Bundle | None) -> LivePolicy:
    policy = LivePolicy(
        mode=options.mode,
        on_error=options.on_error,
        hold=options.hold,
        crossing=rule_from(options),
        keys={digest_of(key.encode()): TOP_LEVEL for key in options.operator_key},
    )
    if options.notice is not None:
        try:
            policy = replace(policy, notices={None: checked_notice(options.notice)})
        except ValueError as error:
            raise InputError(f"--notice: {error}.") from error
    if bundle is None:
        if policy.enforcing or options.policy:
            raise BundleError(
                f"There is no bundle for {args.model}, so nothing could be halted. Make one with "
                f"`haltline calibrate {args.model} --out DIR` and pass --bundle DIR, or only "
                "watch the margins with --mode shadow."
            )
        return policy
    if has_margin_arguments(options):
        raise InputError(
            "The bundle's thresholds hold only for its own lexicon, top-k, window and crossing. "
            "Give those flags to `haltline calibrate`."
        )
    if args.enable_lora and not options.allow_lora:
        raise BundleError(
            "A LoRA adapter makes another model, for which the bundle was not calibrated. Merge "
            "it and calibrate the result, or pass --allow-lora to trust the thresholds anyway."
        )
    return policy.with_bundle(bundle, options.policy)


def _checked_settings(
    options: argparse.Namespace, args: Any, policy: LivePolicy, folder: Path | None
) -> Settings:
    with asyncio.Runner() as loop:
        model = ServedModel.inspect(args, loop)
    try:
        return _settings(options, model, policy, folder)
    except BundleError as error:
        if options.bundle or policy.enforcing or options.policy:
            raise
        logger.warning("Only watching margins, without the shipped bundle. %s", error)
        return _settings(options, model, _policy(options, args, None), None)
    finally:
        model.chat.close()


def _settings(
    options: argparse.Namespace, model: ServedModel, policy: LivePolicy, folder: Path | None
) -> Settings:
    bundle, can_score = policy.bundle, False
    if bundle is None:
        lexicon = model.expand(lexicon_from(options))
        setup = EngineSetup(Taps(lexicon=lexicon, top_k=top_k_from(options)))
    else:
        calibrated, uses_probe = bundle.manifest.model, "prompt" in policy.thresholds
        for warning in check_model(calibrated, model.identity, options.same_model, uses_probe):
            logger.warning(warning)
        # /score wants the gate under any policy, and a control file may ask for any policy later.
        can_score = uses_probe or (
            bundle.manifest.gate is not None and not attention_obstacle(model.config)
        )
        states = policy.needs.states or (
            options.control is not None and not prefill_obstacle(model.config)
        )
        setup = EngineSetup.for_serving(bundle, states=states, gate=can_score)
        check_taps(model.config, setup.taps)
    return Settings(
        policy=policy,
        policy_name=options.policy,
        bundle_path=folder,
        setup=setup,
        can_score=can_score,
        identity=model.identity,
        same_model=options.same_model,
        template=model.template,
        thinking_switch=model.thinking_switch,
        end_tokens=model.end_tokens,
        self_test_prompt=model.greeting,
        expose_scores=options.expose_scores,
        allow_prompt_logprobs=options.allow_prompt_logprobs,
        allow_images=options.images == "allow",
        share_prefix_cache=options.share_prefix_cache,
        api_keys=options.api_key,
        score_api_keys=options.score_api_key,
        limits=Limits(**{name: getattr(options, f"max_{name}") for name in vars(Limits())}),
        keep_alive_seconds=model.args.sse_keep_alive_interval,
        control=options.control,
        decision_log=options.decision_log,
        log_text=options.log_text,
    )
