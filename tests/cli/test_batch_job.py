from dataclasses import dataclass

from leadout.cli.batch_job import stable_repr
from leadout.files import BadRow


def test_a_new_field_changes_the_hash_only_when_it_is_set():
    @dataclass(frozen=True)
    class Later(BadRow):
        hint: str | None = None

    assert stable_repr("BadRow", Later(1, "é")) == r"BadRow(line=1, error='\xe9')"
    assert stable_repr("BadRow", Later(1, "", "x")) == "BadRow(line=1, error='', hint='x')"
