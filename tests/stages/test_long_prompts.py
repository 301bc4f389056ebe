import json

import pytest

from headrace.parsers.output_format import OutputFormat
from headrace.schemas.errors import RequestError
from headrace.schemas.request import parse_request
from headrace.stages.admission import Admission, prompt
from headrace.stages.checkpoint import tokenizer_table

CONTEXT = 20_000
PROSE = "Everything considered, internationalization remains extraordinarily complicated. "


@pytest.mark.parametrize("field", ["prompt", "messages"])
def test_a_text_is_tokenized_only_as_far_as_the_context_holds_and_one_that_fits_is_served(smol, monkeypatch, field):
    admission = Admission(smol, OutputFormat(smol.vocabulary, None, None), max_model_len=CONTEXT)
    token_ids, counted = tokenizer_table.token_ids, []

    def count(tokenizer, text, **options):
        counted.extend(ids := token_ids(tokenizer, text, **options))
        return ids

    def admit(text):
        body = {field: text if field == "prompt" else [{"role": "user", "content": text}]}
        return admission.admit(parse_request(json.dumps(body).encode()), seed=0)

    for module in (tokenizer_table, prompt):
        monkeypatch.setattr(module, "token_ids", count)
    with pytest.raises(RequestError, match="more tokens than that"):
        admit(PROSE * 12_000)
    assert CONTEXT < len(counted) < 1.3 * CONTEXT

    each = len(smol.tokenizer.encode(PROSE * 2).ids) - len(smol.tokenizer.encode(PROSE).ids)
    text = PROSE * ((CONTEXT - 50) // each)
    tokens = admit(text).prompt
    assert len(tokens) > CONTEXT - 70
    assert field == "messages" or list(tokens) == smol.tokenizer.encode(text).ids
