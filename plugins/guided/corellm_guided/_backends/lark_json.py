"""Writes the rules of a JSON schema in llguidance's dialect of Lark.

llguidance's own `%json` refuses an escaped slash, takes an escaped letter in no pattern, key or
listed value, and holds properties to one order. Each of those would bend a valid text into another.
So these rules leave only numbers to it.
"""

import json
from typing import Any

from corellm_guided._allowance import NODE_BYTES, spend
from corellm_guided._backends.llguidance_json import is_satisfiable
from corellm_guided._regex import tree
from corellm_guided._regex.quoting import spell_quoted, spell_quoted_text
from corellm_guided._schema.values import (
    Array,
    Branch,
    Member,
    Number,
    Object,
    String,
    TooIntricateError,
    Value,
    Word,
    graph_of,
)

_BITS = 64  # in a rule's parameter


def terminal(language: tree.Tree) -> str:
    pattern = tree.spell(language)
    return f"/{pattern}/" if pattern else '""'


def json_rule(schema: dict[str, Any], whitespace: tree.Tree) -> str:
    """llguidance's own reading of a schema."""
    spaces = tree.spell(whitespace)
    options: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
    options |= {"whitespace_pattern": spaces} if spaces else {"whitespace_flexible": False}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


class JsonRules:
    """The rules of any number of schemas in one grammar."""

    def __init__(self, whitespace: tree.Tree) -> None:
        self._whitespace, self._spaces = whitespace, tree.spell(whitespace)
        self.lines: list[str] = []
        self._names: dict[Any, str] = {}
        self._spelt: dict[int, tuple[tree.Tree, str]] = {}  # by the id of the tree that it holds
        self._pending: list[Value] = []
        self._any_order = False

    def add(self, schema: dict[str, Any], any_order: bool = False) -> str:
        """Return the expression for a lowered schema."""
        try:
            root = graph_of(schema, is_satisfiable)
        except TooIntricateError:
            root = Value()
        if not root.branches:
            return json_rule(schema, self._whitespace)
        return self.add_value(root, any_order)

    def add_value(self, root: Value, any_order: bool) -> str:
        """Return the expression for a value that is possible."""
        self._any_order, name = any_order, self._value(root)
        while self._pending:
            value = self._pending.pop()
            ways = dict.fromkeys(map(self._branch, value.branches))
            self.lines.append(f"{self._names[value]}: {' | '.join(ways)}")
        return name

    def _value(self, value: Value) -> str:
        if value in self._names:
            return self._names[value]
        if any(isinstance(branch, Array | Object) for branch in value.branches):
            name = f"value{len(self._names)}"
            self._pending.append(value)
        else:  # Scalars that are alike share a rule, since each rule takes time to compile.
            first, *more = dict.fromkeys(map(self._branch, value.branches))
            name = self._named("scalar", " | ".join([first, *more])) if more else first
        self._names[value] = name
        return name

    def _named(self, kind: str, body: str) -> str:
        """The name of a rule or, if `kind` is in capitals, of a lexeme."""
        spend()
        if (kind, body) not in self._names:
            spend(NODE_BYTES + 4 * len(body))
            self._names[kind, body] = name = f"{kind}{len(self._names)}"
            self.lines.append(f"{name}: {body}")
        return self._names[kind, body]

    def _mark(self, form: str) -> str:
        """Punctuation. Each space in `form` stands for the whitespace that it takes in there."""
        if form not in self._names:
            parts = [self._spaces if char == " " else tree.spell_literal(char) for char in form]
            self._names[form] = self._named("MARK", f"/{''.join(parts)}/")
        return self._names[form]

    def _branch(self, branch: Branch) -> str:
        if isinstance(branch, Word):
            return json.dumps(branch.text)
        if isinstance(branch, Number):
            return self._named("number", json_rule(branch.schema, tree.EMPTY))
        if isinstance(branch, String):
            return self._string(branch)
        if isinstance(branch, Array):
            return self._bracketed("[]", self._items(branch), not branch.least)
        may_be_empty = not branch.least and not any(m.is_required for m in branch.members)
        return self._bracketed("{}", self._members(branch), may_be_empty)

    def _string(self, string: String) -> str:
        parts = [*map(self._quoted, string.within)]
        parts += [f"~{self._quoted(one)}" for one in string.without]
        if len(parts) > 1 and string.within[0] is tree.ANY_TEXT:  # Every open object has this part.
            parts[0] = self._named("STRING", parts[0])
        return self._named("STRING", " & ".join(parts))

    def _quoted(self, language: tree.Tree) -> str:
        if id(language) not in self._spelt:
            self._spelt[id(language)] = language, f"/{spell_quoted(language)}/"
        return self._spelt[id(language)][1]

    def _bracketed(self, brackets: str, inside: str, may_be_empty: bool) -> str:
        left, right = brackets[0], brackets[1]
        ways = [f"{self._mark(left + ' ')} {inside} {self._mark(' ' + right)}"] if inside else []
        return " | ".join(ways + [self._mark(f"{left} {right}")] * may_be_empty)

    def _several(self, one: str, least: int, most: int | None) -> str:
        """At least one of `one`, with commas between."""
        if most == 1:
            return one
        counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f"{one} ({self._mark(' , ')} {one}){counts}"

    def _items(self, array: Array) -> str:
        firsts, most = array.firsts[: array.most], array.most
        count = next((at for at, value in enumerate(firsts) if not value.branches), len(firsts))
        rest = ""
        if count == len(array.firsts) and array.rest.branches and most != count:
            left = None if most is None else most - count
            rest = self._several(self._value(array.rest), array.least - count, left)
        for at in reversed(range(count)):
            more = f" ({self._mark(' , ')} {rest}){'?' * (at + 1 >= array.least)}" if rest else ""
            rest = self._named("items", self._value(firsts[at]) + more)
        return rest

    def _members(self, shape: Object) -> str:
        listed = [member for member in shape.members if member.value.branches]
        pairs = [
            self._pair(self._string(key), value) for key, value in shape.others if value.branches
        ]
        other = self._named("other", " | ".join(pairs)) if pairs and shape.most != 0 else ""
        is_counted = other and (shape.least or shape.most is not None)
        if self._any_order and listed and not is_counted:
            return self._in_any_order(listed, other)
        rest = self._named("others", self._several(other, shape.least, shape.most)) if other else ""
        needs_rest = shape.least > 0
        for member in reversed(listed):
            body = self._member(member)
            if rest:
                body += f" ({self._mark(' , ')} {rest}){'' if needs_rest else '?'}"
                body += "" if member.is_required else f" | {rest}"
            rest, needs_rest = self._named("members", body), needs_rest or member.is_required
        return rest

    def _in_any_order(self, listed: list[Member], other: str) -> str:
        """The rules' parameter has a bit for each member that was written, required ones first.

        Past its last bit, only the final check finds a member that is missing.
        """
        listed = sorted(listed, key=lambda member: not member.is_required)
        counted = listed[:_BITS]
        repeatable = [*map(self._member, listed[_BITS:]), *filter(None, [other])]
        name = self._names[object()] = f"shuffled{len(self._names)}"
        ways = [
            f"{self._member(member)} after_{name}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(counted)
        ]
        ways += [f"{one} after_{name}::_" for one in repeatable]
        has_room = "" if repeatable else f" %if not(is_ones([0:{len(counted)}]))"
        required = sum(member.is_required for member in counted)
        is_whole = f" %if is_ones([0:{required}])" if required else ""
        self.lines.append(f"{name}::_: " + "\n    | ".join(ways))
        self.lines.append(
            f'after_{name}::_: {self._mark(" , ")} {name}::_{has_room}\n    | ""{is_whole}'
        )
        return f"{name}::0x0"

    def _member(self, member: Member) -> str:
        return self._pair(
            self._named("STRING", f"/{spell_quoted_text(member.name)}/"), member.value
        )

    def _pair(self, key: str, value: Value) -> str:
        return f"{key} {self._mark(' : ')} {self._value(value)}"
