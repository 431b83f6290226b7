"""What leadout's own backends say about a loaded model, for notes and reports."""

from leadout.model import Abilities, Model


class BackendModel(Abilities):
    """The defaults apply to a `Model` that a user wrote."""

    backend = "own"
    device = "cpu"
    weight_format: str | None = None  # of most of the weights
    weight_bytes = 0
    pass_bytes: int | None = None  # of weights that a pass of one row reads


def describe(model: Model) -> BackendModel:
    return model if isinstance(model, BackendModel) else BackendModel()
