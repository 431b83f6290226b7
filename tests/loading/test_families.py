import pytest

from leadout.loading.families import sibling_for


@pytest.mark.parametrize(
    ("config", "millions", "expected"),
    [
        (("llama", 128256, [128001, 128008, 128009]), 8030, "meta-llama/Llama-3.2-1B-Instruct"),
        (("llama", 128256, 128009), 3213, "meta-llama/Llama-3.2-1B-Instruct"),
        (("llama", 128256, 128001), 8030, "meta-llama/Llama-3.2-1B"),
        (("llama", 128256, 128009), 1236, None),
        (("qwen2", 152064, 151645), 7616, "Qwen/Qwen2.5-0.5B-Instruct"),
        (("qwen2", 151936, 151645), 1544, "Qwen/Qwen2.5-0.5B-Instruct"),
        (("qwen2", 151936, 151643), 3086, "Qwen/Qwen2.5-0.5B"),
        (("qwen2", 151936, 151645), 494, None),
        (("qwen2", 32000, 2), 7000, None),
        (("qwen3", 151936, 151645), 4022, "Qwen/Qwen3-0.6B"),
        (("qwen3", 151936, 151643), 4022, "Qwen/Qwen3-0.6B-Base"),
        (("qwen3", 151936, 151645), 752, None),
        (("qwen3_moe", 151936, 151645), 30532, "Qwen/Qwen3-0.6B"),
        (("gemma3", None, [1, 106]), 3880, "google/gemma-3-270m-it"),
        (("gemma3_text", 262144, [1, 106]), 1000, "google/gemma-3-270m-it"),
        (("gemma3_text", 262144, 1), 268, None),
        (("mistral", 32768, 2), 7248, None),
    ],
)
def test_a_sibling_fits_whatever_the_padding_and_is_never_the_model(config, millions, expected):
    values = dict(zip(("model_type", "vocab_size", "eos_token_id"), config, strict=True))
    assert sibling_for(values, millions * 10**6, millions * 2 * 10**6) == expected
