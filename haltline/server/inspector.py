"""The inspector: one page that shows a prompt's margins, scores and verdict."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

if TYPE_CHECKING:
    from haltline.bundle.policies import LivePolicy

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
    return {
        "model_name": state.model_name,
        "mode": live.mode,
        "policy": live.name,
        "window": live.crossing.window,
        "thresholds": dict.fromkeys(("tau", "prompt", "fused")) | live.thresholds,
        "budget": live.budget,
        "tenant": live.tenant,
    }


@cache
def _assemble() -> tuple[str, dict[str, str]]:
    """Inline the style and the script, and let the browser run those two and nothing else."""
    html, style, script = (
        (files("haltline.server") / "static" / f"inspector.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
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
