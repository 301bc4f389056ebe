"""Get an instance of a Pydantic model from text, with Headrace's own client.

python examples/extract.py "Name: Ada Lovelace. Age: 36. City: London."
"""

import sys

from pydantic import BaseModel, Field

from headrace import SyncClient


class Person(BaseModel):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=40)


if __name__ == "__main__":
    text = " ".join(sys.argv[1:]) or "Name: Ada Lovelace. Age: 36. City: London."
    body = {"messages": [{"role": "user", "content": f"Give the person as JSON. {text}"}], "temperature": 0}
    with SyncClient() as client:
        print(repr(client.parse(body, Person)))
