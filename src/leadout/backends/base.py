"""What leadout's own backends say about a loaded model, for notes and reports."""

from leadout.model import Abilities, Model


class BackendModel(Abilities):
    """The defaults stand for a Model that a user wrote."""

    backend = "own"
    device = "cpu"
    weight_format: str | None = None  # of most of the weights
    weight_bytes = 0
    pass_bytes: int | None = None  # of weights that a pass of one row reads

    def for_heads(self) -> Model | None:
        """Another form of this model, if this one cannot give a head its hidden states."""
        return None


def describe(model: Model) -> BackendModel:
    return model if isinstance(model, BackendModel) else BackendModel()
