import pytest

from haltline.report.analysis import analyse
from tests.report.planted import baseline_prompts, observations, planted_rows


@pytest.fixture(scope="session")
def planted_report():
    return analyse(
        observations(planted_rows()), policy="default", baseline_prompts=baseline_prompts()
    )
