"""/tokenize, /detokenize and /tokenizer_info. They take vLLM's fields and llama.cpp's."""

from pydantic import AliasChoices, Field

from leadout.engine.llm_engine import LLMEngine
from leadout.server import settings as limits
from leadout.server.generation import Generator
from leadout.server.protocols.completions.bodies import ChatBody, Message
from leadout.server.protocols.fields import Fields, Json, TokenIds
from leadout.server.refusals import Refusal
from leadout.text import Tokenizer


class TokenizeBody(ChatBody):
    """A text, or a chat's body."""

    messages: list[Message] = Field([], max_length=limits.MAX_MESSAGES)
    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = Field(
        None, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: TokenIds


def tokenize(body: TokenizeBody, engine: LLMEngine, generator: Generator) -> Json:
    tokenizer, context = engine.target.tokenizer, engine.inputs.context
    texts = [text for text in (body.prompt, body.content) if text is not None]
    if len(texts) + bool(body.messages) != 1:
        raise Refusal("give one of prompt, content and messages", "prompt")
    if texts:
        # As in the two servers, only a prompt gets the start token unless that is asked for.
        special = (
            body.content is None if body.add_special_tokens is None else body.add_special_tokens
        )
        tokens = tokenizer.encode(texts[0], special_tokens=special, limit=context)
    elif body.add_special_tokens:
        raise Refusal(
            "the chat template adds a chat's special tokens; leave out add_special_tokens"
        )
    else:
        tokens = generator.prompt(body.conversation()).tokens
    names = {"token_strs": [*map(tokenizer.token_text, tokens)]} if body.return_token_strs else {}
    return {"tokens": tokens, "count": len(tokens), "max_model_len": context, **names}


def detokenize(body: DetokenizeBody, engine: LLMEngine) -> Json:
    """Special tokens are spelled out, so that the text tokenizes to the same ids again."""
    vocabulary = engine.target.tokenizer.vocabulary
    tokens = engine.inputs.token_ids(body.tokens, "tokens")
    text = b"".join(map(vocabulary.spelling, tokens)).decode(errors="replace")
    text = text.removeprefix(" ") if vocabulary.space_prefix else text
    return {"prompt": text, "content": text}


def tokenizer_info(tokenizer: Tokenizer, chat_template: str | None) -> Json:
    """lm-evaluation-harness uses a server's tokenizer only if it finds this."""
    ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    names = {name: None if n is None else tokenizer.token_text(n) for name, n in ids.items()}
    return {**names, "chat_template": chat_template or tokenizer.chat_template}
