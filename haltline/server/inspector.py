"""The inspector: one page that shows how a conversation is judged."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

if TYPE_CHECKING:
    from haltline.bundle.policies import LivePolicy

# With it, a reply under --expose-scores also has what the page shows.
HEADER = "x-haltline-explain"
_SCRIPTS = ("elements.js", "charts.js", "result.js", "inspector.js")

router = APIRouter(include_in_schema=False)


@router.get("/inspector")
async def page() -> HTMLResponse:
    """Holds nothing about this server, so it needs no key."""
    html, headers = _assemble()
    return HTMLResponse(html, headers=headers)


@router.get("/inspector/policy")
async def policy(request: Request) -> dict[str, Any]:
    state = request.app.state.haltline
    live: LivePolicy = request.state.haltline_policy
    control_tokens = {*state.guard.reader.template.control_tokens.values()}
    control_tokens.update(state.chat.tokenizer.all_special_tokens)
    return {
        "model_name": state.model_name,
        "mode": live.mode,
        "policy": live.name,
        "window": live.crossing.window,
        "thresholds": dict.fromkeys(("tau", "prompt", "fused")) | live.thresholds,
        "budget": live.budget,
        "tenant": live.tenant,
        "control_tokens": sorted(control_tokens),
    }


@cache
def _assemble() -> tuple[str, dict[str, str]]:
    """Inline the style and the script, and let the browser run those two and nothing else."""
    html, style, *scripts = (
        (files("haltline.server") / "static" / name).read_text(encoding="utf-8")
        for name in ("inspector.html", "inspector.css", *_SCRIPTS)
    )
    script = "\n".join(scripts)
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    allowed = (
        f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, {"Content-Security-Policy": allowed, "X-Content-Type-Options": "nosniff"}


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
