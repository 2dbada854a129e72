import json
from typing import NamedTuple
import jsonschema


class Gap(NamedTuple):
    keyword: str
    path: str


class Schema:
    def __init__(self, source: str) -> None:
        self.root = json.loads(source)
        self._validator = jsonschema.Draft202012Validator(self.root)

    def parse(self, text: str) -> object:
        value = json.loads(text)
        self._validator.validate(value)
        return value
