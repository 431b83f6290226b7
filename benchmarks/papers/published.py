"""The papers' figures, by our case's title and our draft's label."""

from types import MappingProxyType

# Leviathan et al., T5-XXL: (γ, expected speed-up, measured speed-up).
T5_SPEED = MappingProxyType(
    {
        ("English-German, T=0", "small"): (7, 3.2, 3.4),
        ("English-German, T=0", "base"): (7, 3.3, 2.8),
        ("English-German, T=1", "small"): (7, 2.3, 2.6),
        ("English-German, T=1", "base"): (5, 2.4, 2.4),
        ("CNN/DailyMail, T=0", "small"): (5, 2.4, 3.1),
        ("CNN/DailyMail, T=0", "base"): (5, 2.6, 3.0),
        ("CNN/DailyMail, T=1", "small"): (5, 1.9, 2.3),
        ("CNN/DailyMail, T=1", "base"): (3, 1.8, 2.2),
    }
)

# Leviathan et al.: α at temperatures 0 and 1, by task.
ALPHA = MappingProxyType(
    {
        ("English-German", "small"): (0.75, 0.62),
        ("English-German", "base"): (0.80, 0.68),
        ("English-German", "unigram"): (0.08, 0.07),
        ("English-German", "bigram"): (0.20, 0.19),
        ("CNN/DailyMail", "small"): (0.65, 0.53),
        ("CNN/DailyMail", "base"): (0.73, 0.55),
        ("CNN/DailyMail", "unigram"): (0.13, 0.08),
        ("CNN/DailyMail", "bigram"): (0.23, 0.16),
        ("lm1b", "distilgpt2"): (0.88, 0.89),  # their 6M model
        ("lm1b", "unigram"): (0.03, 0.03),
        ("lm1b", "bigram"): (0.05, 0.05),
        ("Dialog", "135M"): (0.61, 0.57),  # LaMDA 100M
        ("Dialog", "360M"): (0.71, 0.71),  # LaMDA 2B
    }
)

# Chen et al., read second-hand: (speed-up, quality from plain to speculative).
CHINCHILLA = MappingProxyType(
    {
        "XSum, T=1, nucleus 0.8": (1.92, "0.112 → 0.114"),
        "XSum, T=0": (2.01, "unchanged"),
        "HumanEval, T=0.8, nucleus 0.95": (2.46, "0.451 → 0.470"),
    }
)
