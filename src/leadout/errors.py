"""The exceptions that users can cause."""


class LeadoutError(Exception):
    """Bad input. The message is one line that names the cause and the way out."""


class PromptTooLongError(LeadoutError):
    """The prompt leaves no room in the context."""

    def __init__(self, message: str, tokens: int | None = None) -> None:
        """`tokens` is the prompt's length. It is None if counting stopped at the limit."""
        super().__init__(message)
        self.tokens = tokens


class NotNativeError(LeadoutError):
    """The kernels do not implement this model, though the torch backend may."""


class GpuError(LeadoutError):
    """The GPU or its driver is missing, too old, or has failed."""


class OutOfMemoryError(LeadoutError, MemoryError):
    """The host's memory or a GPU's is too small for what was asked."""


class SchemaError(LeadoutError):
    """A finished answer breaks a part of its JSON schema that no grammar can enforce."""


def missing_extra(what: str, extra: str) -> LeadoutError:
    return LeadoutError(
        f"{what} needs the {extra} extra; in leadout's folder, run: pip install '.[{extra}]'"
    )
