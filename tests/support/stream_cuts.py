import json
from contextlib import suppress

from leadout.server.requests import Function, Offer
from leadout.server.tools.reader import AnswerReader
from leadout.text.thinking import HARMONY, THINK_TAGS, ThoughtSplitter


def reader_for(form, parallel=True, **schemas):
    functions = [Function(name, parameters=schema) for name, schema in schemas.items()]
    thoughts = ThoughtSplitter(HARMONY if form.name == "Harmony" else THINK_TAGS)
    return AnswerReader(thoughts, form, Offer(functions, parallel=parallel) if functions else None)


def read(pieces, form, cut=False, **options):
    reader, texts, calls = reader_for(form, **options), {"thought": "", "text": ""}, []
    for count, piece in enumerate(pieces, 1):
        last = count == len(pieces)
        for part in reader.add(piece, last, cut and last):
            if part.kind == "call":
                calls.append([part.text, ""])
            elif part.kind == "arguments":
                calls[-1][1] += part.text
            else:
                texts[part.kind] += part.text
    return *texts.values(), calls


def however_cut(text, form, **options):
    """The thought, the text and the calls, whose arguments are parsed if they can be."""
    *texts, calls = result = read([text], form, **options)
    assert read([*text, ""], form, **options) == result
    for cut in range(len(text)):
        assert read([text[:cut], text[cut:]], form, **options) == result
    for call in calls:
        with suppress(ValueError):
            parsed = json.loads(call[1])
            assert call[1] == json.dumps(parsed, ensure_ascii=False)
            call[1] = parsed
    return *texts, [tuple(call) for call in calls]
