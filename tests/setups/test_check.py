"""`haltline check` passes a sound engine, and fails one whose decode steps are misread."""

import re

from tests.rig.server import HALTLINE, environment, started
from tests.rig.tiny import random_model, saved
from tests.setups.guarded import FLAGS


def check(folder, *flags):
    model, log = saved(random_model("llama"), folder / "model"), folder / "log"
    command = [
        *HALTLINE,
        "check",
        model,
        "--cost-requests",
        1,
        4,
        "--cost-tokens",
        4,
        *FLAGS,
        *flags,
    ]
    with started(list(map(str, command)), log, environment()) as process:
        status = process.wait(900)
    _, _, summary = log.read_text().rpartition("layers read:")
    return status, summary


def test_a_sound_engine_passes_with_no_bundle(tmp_path):
    status, summary = check(tmp_path, "--api-key", "secret", "--served-model-name", "tiny")
    assert (status, summary.count("  ok  ")) == (0, 5), summary
    assert re.findall(r"cost +(\d) at once: \d\.\d+ of stock vLLM's", summary) == ["1", "4"]
    assert summary.endswith("Everything agrees.\n")
    assert not re.search(r"INFO.*\.py:\d+\]", (tmp_path / "log").read_text())


def test_rows_that_are_mixed_up_in_a_batch_are_found(tmp_path):
    status, summary = check(tmp_path, "--worker-extension-cls", "tests.rig.shuffled.Worker")
    assert status == 1, summary
    assert "FAILED  a mixed batch" in summary and "ok      decode steps" in summary
