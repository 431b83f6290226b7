"""Users' files: text and prompts in, batch results out. Private to the package."""

from leadout.files.batch_results import BatchResults, JobId, job_of, result_line
from leadout.files.prompt_files import read_prompts
from leadout.files.records import BadRow, Prompt
from leadout.files.text_files import read_text

__all__ = [
    "BadRow",
    "BatchResults",
    "JobId",
    "Prompt",
    "job_of",
    "read_prompts",
    "read_text",
    "result_line",
]
