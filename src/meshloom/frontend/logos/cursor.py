"""A position in a list of LOGOS tokens, and how deeply the parser is nested there."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

from meshloom.errors import BadInput
from meshloom.frontend.logos.lexer import Token

MAX_NESTING = 100

RESERVED_WORDS = {"let", "set", "if", "otherwise", "else", "elif", "while", "repeat", "return", "show", "break", "push"}
RESERVED_WORDS |= {"and", "or", "not", "is", "be", "of"}
CONSTANTS = {"true": True, "false": False, "nothing": None, "infinity": math.inf, "nan": math.nan}


class Cursor:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.at = 0
        self.depth = 0

    def peek(self, ahead: int = 0) -> Token:
        at = self.at + ahead
        return self.tokens[at if at < len(self.tokens) else -1]

    def take(self) -> Token:
        token = self.peek()
        self.at += 1
        return token

    def sees(self, phrase: str) -> bool:
        first, _, rest = phrase.partition(" ")
        if self.peek().key != first:
            return False
        return all(self.peek(ahead).key == word for ahead, word in enumerate(rest.split(), 1))

    def accept(self, phrase: str) -> bool:
        if found := self.sees(phrase):
            self.at += len(phrase.split())
        return found

    def accept_any(self, phrases: Mapping[str, str]) -> str | None:
        key = self.peek().key
        return next(
            (op for phrase, op in phrases.items() if key and phrase.startswith(key) and self.accept(phrase)), None
        )

    def expect(self, phrase: str) -> None:
        if not self.accept(phrase):
            raise self.unexpected(f"'{phrase}'")

    def unexpected(self, wanted: str) -> BadInput:
        token = self.peek()
        layout = {"indent": "a deeper indentation", "dedent": "the end of the block", "end": "the end of the section"}
        found, span = layout.get(token.kind, f"'{token.text[:40]}'"), token.span
        if token.kind in ("indent", "dedent") and self.at and wanted != "a statement":
            found, span = "the end of the line", self.tokens[self.at - 1].end
        return BadInput(f"expected {wanted}, found {found}", span)

    def name(self) -> str:
        if self.peek().kind != "word" or self.peek().key in RESERVED_WORDS or self.peek().text in CONSTANTS:
            raise self.unexpected("a name")
        return self.take().text

    def deepen(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise BadInput(
                f"this is nested deeper than the limit of {MAX_NESTING}; split it with Let", self.peek().span
            )

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer = self.depth
        self.deepen()
        yield
        self.depth = outer

    @contextmanager
    def level(self) -> Iterator[None]:
        """A chain of operators is as deep as it is long, but only until it ends."""
        outer = self.depth
        yield
        self.depth = outer

    def after_index(self, ahead: int) -> str:
        """The key of the token after the number, the name or the parenthesis that is `ahead`."""
        ahead += self.peek(ahead).key == "-" and self.peek(ahead + 1).kind == "number"
        if self.peek(ahead).key == "(":
            return self.peek(self._closers.get(self.at + ahead, len(self.tokens)) - self.at + 1).key
        return self.peek(ahead + 1).key if self.peek(ahead).kind in ("word", "number") else ""

    @cached_property
    def _closers(self) -> dict[int, int]:
        closers, opened = {}, []
        for at, token in enumerate(self.tokens):
            if token.key == "(":
                opened.append(at)
            elif token.key == ")" and opened:
                closers[opened.pop()] = at
        return closers
