"""Write a report as one self-contained page, and as JSON."""

import base64
import json
import re
from pathlib import Path

import jinja2

from haltline.bundle.migrate import check_format, upgrade_report
from haltline.calibrate.plan import ONSET_TOKENS
from haltline.errors import InputError
from haltline.report.figures import draw_figures
from haltline.report.schema import MIN_GOALS, Report


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("haltline.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # The odd pieces are a sentence's counts and intervals, which the page sets more quietly.
    environment.filters["split_intervals"] = re.compile(r"(\([^()]*95% interval[^()]*\))").split
    # As images, the figures can run no script, and nothing on the page needs to skip escaping.
    figures = {name: base64.b64encode(svg).decode() for name, svg in draw_figures(report).items()}
    page = environment.get_template("report.html")
    return page.render(
        report=report, figures=figures, min_goals=MIN_GOALS, onset_tokens=ONSET_TOKENS
    )


def read_report(path: Path) -> Report:
    document = json.loads(path.read_bytes())
    check_format(document.get("format"), str(path))
    return Report.model_validate(upgrade_report(document))


def write_report(report: Report, folder: Path) -> None:
    """Write report.json and report.html."""
    files = {"report.json": report.model_dump_json(indent=1) + "\n", "report.html": render(report)}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, "utf-8")
    except OSError as error:
        raise InputError(
            f"{folder}: cannot write the report ({error.strerror}). Give --out a writable folder."
        ) from error
