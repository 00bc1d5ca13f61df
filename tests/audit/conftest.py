import pytest

from haltline.audit.analysis import analyse
from tests.audit.planted import baseline_prompts, observations, planted_rows


@pytest.fixture(scope="session")
def planted_report():
    return analyse(
        observations(planted_rows()), policy="default", baseline_prompts=baseline_prompts()
    )
