"""Parse vLLM's flags and start its server or its engine, with the plugin switched on."""

import argparse
import os
import signal
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from haltline.bundle.manifest import ModelIdentity
from haltline.engine.patching import Wrapper, wraps
from haltline.engine.plugin import SWITCH
from haltline.engine.setup import EngineSetup
from haltline.engine.startup.support import check_flags
from haltline.errors import InputError, UnsupportedEngineError

SUPPORTED_VLLM = SpecifierSet(">=0.32,<0.37")
_HOST_IP = "VLLM_HOST_IP"


def parse_flags(
    model: str | None, flags: Sequence[str], default_model: str | None, **defaults: Any
) -> Any:
    """The flags of `vllm serve`, checked, with Haltline's defaults where none was given."""
    had_address = _HOST_IP in os.environ
    _prepare_environment()
    _check_installation()
    from vllm import envs
    from vllm.entrypoints.cli.serve import validate_parsed_serve_args

    parser = vllm_parser()
    parser.set_defaults(model=default_model, host="127.0.0.1", **_platform_defaults() | defaults)
    args = parser.parse_args([*([model] if model else []), *flags])
    if not had_address and _spans_machines(args):
        del os.environ[_HOST_IP]
    args.model = args.model_tag or args.model
    if args.model is None:
        raise InputError("Name the model, as a hub id or a folder.")
    try:
        validate_parsed_serve_args(args)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    check_flags(args, bool(envs.VLLM_USE_RUST_FRONTEND))
    return args


def vllm_parser() -> Any:
    # Releases define it in different places, and this module imports it in each.
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    _set_up_like_vllms_command()
    return make_arg_parser(FlexibleArgumentParser(prog="haltline"))


def pin_revision(args: Any, calibrated: ModelIdentity) -> None:
    """Load the commit that a bundle was fitted on, unless the flags choose another source."""
    from vllm import envs

    # A commit means something only in its own repository on the Hugging Face Hub.
    is_same_repository = args.model.lower() == calibrated.name.lower() and not (
        Path(args.model).exists() or args.hf_config_path or envs.VLLM_USE_MODELSCOPE
    )
    if args.revision is None and calibrated.revision and is_same_repository:
        args.revision = calibrated.revision
        if args.tokenizer not in (None, args.model):
            # vLLM would look for the model's commit in the tokenizer's repository.
            args.tokenizer_revision = args.tokenizer_revision or "main"


def attach_setup(args: Any, setup: EngineSetup) -> None:
    args.additional_config = {**(args.additional_config or {}), **setup.as_config()}


def exit_on_signals() -> None:
    """Until the server listens, and drains instead. A container's first process has no default."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(0 if number == signal.SIGTERM else 128 + number)

    signal.signal(signal.SIGTERM, leave)
    signal.signal(signal.SIGINT, leave)


def run_server(args: argparse.Namespace) -> None:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.launchers.api_server import entry
    from vllm.logger import configure_logging_from_args

    # vLLM has just set a handler that raises KeyboardInterrupt, which it swallows while it waits
    # for the engine.
    @wraps(entry, "setup_server")
    def setup_server(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        exit_on_signals()
        return original(*args, **kwargs)

    configure_logging_from_args(args)
    ServeSubcommand.cmd(args)


def open_engine(args: argparse.Namespace) -> AbstractAsyncContextManager[Any]:
    from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client

    engine: AbstractAsyncContextManager[Any] = build_async_engine_client(args)
    return engine


def _prepare_environment() -> None:
    os.environ[SWITCH] = "1"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_DISABLE_LOG_LOGO", "1")
    # Otherwise vLLM opens a socket to a public address to learn its own, and binds to that.
    os.environ.setdefault(_HOST_IP, "127.0.0.1")


def _spans_machines(args: Any) -> bool:
    """From what vLLM parsed, so that every spelling of a flag counts, and a --config file too."""
    leader = args.data_parallel_address
    return args.nnodes > 1 or leader not in (None, "127.0.0.1", "localhost", "::1")


def _set_up_like_vllms_command() -> None:
    if find_spec("vllm.entrypoints.common") and find_spec("vllm.entrypoints.common.startup"):
        from vllm.entrypoints.common.startup import cli_env_setup
    else:
        from vllm.entrypoints.serve.utils.api_utils import cli_env_setup
    cli_env_setup()


def _check_installation() -> None:
    if find_spec("vllm") is None:
        raise UnsupportedEngineError(
            "vLLM is not installed. Install Haltline with its `cuda` extra, or run `make serve`."
        )
    import vllm

    check_version(vllm.__version__)
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "haltline" not in allowed.split(","):
        raise UnsupportedEngineError(
            "VLLM_PLUGINS does not list haltline, so the plugin would not load. Add it, or unset "
            "the variable."
        )
    if not entry_points(group="vllm.general_plugins", name="haltline"):
        raise UnsupportedEngineError(
            "Haltline's plugin is not registered with vLLM. Install the package with pip or uv, "
            "rather than putting it on PYTHONPATH."
        )


def check_version(version: str) -> None:
    if Version(version).base_version not in SUPPORTED_VLLM:
        raise UnsupportedEngineError(
            f"Haltline attaches to vLLM's internals and supports {SUPPORTED_VLLM}, but {version} "
            "is installed. Install a supported release."
        )


def is_cpu() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.is_cpu())


def _platform_defaults() -> dict[str, Any]:
    if not is_cpu():
        return {}
    # vLLM's own would reserve most of the machine's memory and one of its cores.
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    if os.environ["VLLM_CPU_OMP_THREADS_BIND"] == "nobind":
        # Unbound threads need no worker process, and the engine would spin while waiting on one.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    # Compiling adds minutes to start-up for about a tenth in speed. bfloat16 is slow where it is
    # emulated, and under AMX it packs the KV cache in a way that cannot be read.
    native = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    return {"dtype": "auto" if native else "float32", "enforce_eager": True}
