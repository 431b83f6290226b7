"""A GGUF file's settings for rotary embeddings, in transformers' terms."""

from decimal import Decimal
from typing import Any

from leadout.checkpoints.files import quoted
from leadout.checkpoints.gguf_keys import GgufKeys

_YARN_ONLY = ("attn_factor", "yarn_attn_factor", "yarn_truncate")


def rope_parameters(keys: GgufKeys, default_kind: str = "linear") -> dict[str, Any]:
    scaling = rope_scaling(keys, default_kind) or {"rope_type": "default"}
    return {"rope_theta": keys.real("rope.freq_base", 10000.0), **scaling}


def rope_scaling(keys: GgufKeys, default_kind: str = "linear") -> dict[str, Any] | None:
    kind = keys.get("rope.scaling.type") or default_kind
    if kind not in ("none", "default", "linear", "yarn"):
        raise keys.unsupported(f"{quoted(kind)} rope scaling")
    key = "rope.scaling.factor" if keys.get("rope.scaling.factor") else "rope.scale_linear"
    is_scaled = kind in ("linear", "yarn") and keys.get(key, 1) not in (0, 1)
    fixed = ["yarn_ext_factor", "extrapolation_factor"]
    for setting in fixed if is_scaled and kind == "yarn" else [*fixed, *_YARN_ONLY]:
        if (value := keys.get(f"rope.scaling.{setting}", 1)) != 1:
            raise keys.unsupported(f"rope scaling with {setting} = {quoted(value)}")
    if not is_scaled:
        return None
    scaling = {"rope_type": kind, "factor": keys.real(key)}
    return scaling | _yarn(keys, keys.real(key)) if kind == "yarn" else scaling


def _yarn(keys: GgufKeys, factor: float) -> dict[str, Any]:
    """ollama spells several of these keys in its own way, which is the second one tried."""

    def setting(name: str, ollamas: str, default: float | None = None) -> float | None:
        for key in (f"rope.scaling.{name}", f"rope.scaling.{ollamas}"):
            if keys.get(key):
                return keys.real(key)
        return default

    yarn: dict[str, Any] = {
        "original_max_position_embeddings": keys.count(
            "rope.scaling.original_context_length", keys.count("context_length")
        ),
        "beta_fast": setting("yarn_beta_fast", "beta_fast", 32.0),
        "beta_slow": setting("yarn_beta_slow", "beta_slow", 1.0),
    }
    if not keys.get("rope.scaling.yarn_truncate", True):
        yarn["truncate"] = False
    if factor < 1:
        raise keys.invalid("rope.scaling.factor")
    log = float(Decimal(factor).ln())  # the same on every platform, which libm's is not
    gain = 1 + 0.1 * log
    if all_dims := setting("yarn_log_multiplier", "mscale_all_dim"):
        yarn |= {"mscale": 1.0, "mscale_all_dim": all_dims}
        gain /= 1 + 0.1 * all_dims * log
    # yarn_attn_factor is the config's attention_factor, which replaces YaRN's own gain.
    # attn_factor is llama.cpp's, which multiplies it.
    given = keys.real("rope.scaling.yarn_attn_factor", gain)
    if (total := given * keys.real("rope.scaling.attn_factor", 1.0)) != gain:
        yarn["attention_factor"] = total
    return yarn
