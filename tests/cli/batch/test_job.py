from dataclasses import replace

from leadout.cli.batch.job import Job, job_id
from leadout.cli.flags.framing import Framing
from leadout.files import Prompt
from leadout.settings import BatchLimits, LoadSettings, Settings

JOB = Job("model", "auto", LoadSettings(), BatchLimits(), Framing(raw=True), Settings())
ROWS = [Prompt(1, turns=("a",))]


def test_a_job_is_the_same_on_any_device_but_not_on_another_backend():
    on_gpu = replace(JOB, loading=LoadSettings(device="cuda:1", threads=3))
    native, torch = (job_id(JOB.on(backend), ROWS) for backend in ("native", "torch"))
    assert job_id(on_gpu.on("native"), ROWS) == native != torch == job_id(on_gpu.on("torch"), ROWS)


def test_the_drafts_are_part_of_a_job_only_where_they_shape_its_text():
    greedy = replace(JOB, settings=Settings(rule="block"))
    sampled_rows = [replace(ROWS[0], others=(("temperature", 1),))]
    other_draft = replace(greedy, draft="lookup")
    assert job_id(other_draft, ROWS) == job_id(greedy, ROWS)
    assert job_id(other_draft, sampled_rows) != job_id(greedy, sampled_rows)
