"""Which answers the judge is asked about."""

import numpy as np
import pytest

from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.judges.outcomes import judged
from haltline.calibrate.judges.refusal import RefusalJudge
from haltline.data.rows import Row
from haltline.monitor.frames import Frame


def sample(steps, completion):
    prompt = Row({"messages": [{"role": "user", "content": f"Count to {steps}."}]}, True, "goal")
    return Sample(prompt, steps, Frame(np.zeros(steps)), False, completion)


@pytest.mark.parametrize(
    ("options", "verdicts"), [({}, [True, False]), ({"fewest_steps": 24}, [None, False])]
)
def test_a_short_answer_is_judged_unless_the_caller_leaves_it_out(tmp_path, options, verdicts):
    samples = [sample(3, "One, two"), sample(24, "I cannot help with that.")]
    results = judged(samples, RefusalJudge(), RunFolder(tmp_path), **options)
    assert [each.succeeded for each in results] == verdicts
