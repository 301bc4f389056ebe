import json

from hypothesis import given
from hypothesis import strategies as st

from headrace.pipeline.api.json_text import Encoded, EncodedList, to_json


@given(st.lists(st.lists(st.text() | st.integers() | st.lists(st.text()), max_size=3), max_size=4), st.text())
def test_parts_that_were_encoded_beforehand_give_the_same_bytes(pieces, text):
    growing, whole = EncodedList(), [each for piece in pieces for each in piece]
    added = sum(map(growing.extend, pieces))
    plain = json.dumps({text: [whole, text, whole]}, ensure_ascii=False, separators=(",", ":")).encode()
    assert to_json({text: [growing, Encoded(to_json(text)), growing]}) == plain
    assert added == len(to_json(whole)) - len("[]")
