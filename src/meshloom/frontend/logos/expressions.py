"""Parses LOGOS expressions and types. Few words are reserved: most are keywords only where a name cannot be."""

import re

from meshloom.errors import BadInput, Span, suggest
from meshloom.frontend.logos.cursor import CONSTANTS, RESERVED_WORDS, Cursor
from meshloom.frontend.logos.lexer import TOO_WIDE, Token, line_tokens
from meshloom.frontend.logos.runtime import BUILTINS
from meshloom.frontend.logos.syntax import Between, Call, Empty, Expr, Literal, Name, Operation, Type

_TYPES = {
    "Int": "int",
    "Nat": "int",
    "Byte": "int",
    "Real": "float",
    "Float": "float",
    "Bool": "bool",
    "Boolean": "bool",
}
_TYPES |= {"Text": "text", "String": "text"} | {f"Word{bits}": f"word{bits}" for bits in (8, 16, 32, 64)}
_SEQUENCES = ("Seq", "List", "Vec")
_NOUNS = {"sum": "+", "product": "*", "difference": "-", "quotient": "/", "remainder": "%"}
_ORDERINGS = {symbol: symbol for symbol in ("<", "<=", ">", ">=")}

# A phrase comes before any other that it starts with.
_COMPARISONS = _ORDERINGS | {
    "==": "==",
    "=": "==",
    "!=": "!=",
    "equals": "==",
    "is equal to": "==",
    "is identical to": "==",
    "is not equal to": "!=",
    "is not": "!=",
    "is less than or equal to": "<=",
    "is greater than or equal to": ">=",
    "is less than": "<",
    "is before": "<",
    "is greater than": ">",
    "is after": ">",
    "is at most": "<=",
    "is at least": ">=",
    "is approximately equal to": "approximately",
    "is approximately": "approximately",
}
_LEVELS = (
    {"|": "|"},
    {"^": "^", "xor": "^"},
    {"&": "&"},
    {
        "+": "+",
        "plus": "+",
        "-": "-",
        "minus": "-",
        "followed by": "join",
        "contains": "contains",
        "copies of": "copies",
    },
    {"shifted left by": "shl", "shifted right by": "shr"},
    {"*": "*", "times": "*", "/": "/", "divided by": "/", "//": "//", "%": "%", "mod": "%", "modulo": "%"},
    {"**": "**", "to the power of": "**"},
)
_BINARY = {phrase.split()[0]: level for level, phrases in enumerate(_LEVELS) for phrase in phrases}
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_FORMAT = re.compile(r"[<>^]?[0-9]{0,4}(\.[0-9]{1,3})?|\$")


class ExpressionParser(Cursor):
    # Types.

    def type(self) -> Type:
        with self.nested():
            if self.accept("("):
                inner = self.type()
                self.expect(")")
                return inner
            if self.peek().kind != "word":
                raise self.unexpected("a type")
            token = self.take()
            if token.text in _SEQUENCES:
                self.expect("of")
                inner = self.type()
                return inner._replace(rank=inner.rank + 1)
        if token.text not in _TYPES:
            hint = suggest(token.text, [*_TYPES, *_SEQUENCES])
            raise BadInput(f"the type '{token.text}' is outside the numeric subset of LOGOS; {hint}", token.span)
        return Type(_TYPES[token.text])

    def refined_type(self) -> Type:
        type = self.type()
        return type._replace(refinement=self.expression()) if self.accept("where") else type

    # Operators, loosest first.

    def expression(self) -> Expr:
        return self._logical("or")

    def _logical(self, word: str) -> Expr:
        with self.nested() if word == "or" else self.level():
            left = self._logical("and") if word == "or" else self.comparison()
            while self.sees(word):
                span = self.take().span
                self.deepen()
                left = Operation(word, (left, self._logical("and") if word == "or" else self.comparison()), span)
            return left

    def comparison(self) -> Expr:
        span = self.peek().span
        if self.accept("not"):
            with self.nested():
                return Operation("not", (self.comparison(),), span)
        left = self.arithmetic()
        span = self.peek().span
        if (special := self._predicate(left, span)) is not None:
            return special
        if not (op := self.accept_any(_COMPARISONS)):
            if self.sees("is"):
                self.take()
                raise self.unexpected("a comparison such as 'equal to', 'less than' or 'at most'")
            return left
        right = self.arithmetic()
        if op in _ORDERINGS and (second := self.accept_any(_ORDERINGS)):
            return Between((op, second), (left, right, self.arithmetic()), span)
        return Operation(op, (left, right), span)

    def _predicate(self, left: Expr, span: Span) -> Expr | None:
        def leaves(divisor: Expr, remainder: int) -> Expr:
            return Operation("==", (Operation("%", (left, divisor), span), Literal(remainder, span)), span)

        if self.accept("is between"):
            low = self.arithmetic()
            self.expect("and")
            return Between(("<=", "<="), (low, left, self.arithmetic()), span)
        if self.accept("is even") or self.accept("is odd"):
            return leaves(Literal(2, span), int(self.peek(-1).key == "odd"))
        if self.accept("is divisible by"):
            return leaves(self.arithmetic(), 0)
        if self.sees("is") and self.peek(1 + (self.peek(1).key == "-")).kind == "number":
            self.take()
            return Operation("==", (left, self.arithmetic()), span)
        if self.accept("in"):
            return Operation("contains", (self.arithmetic(), left), span)
        if self.accept("not in"):
            return Operation("not", (Operation("contains", (self.arithmetic(), left), span),), span)
        return None

    def arithmetic(self, loosest: int = 0) -> Expr:
        with self.level():
            left = self._unary()
            while (level := _BINARY.get(self.peek().key, -1)) >= loosest:
                token = self.peek()
                if (token.starts_line and self.assignment_ahead()) or not (op := self.accept_any(_LEVELS[level])):
                    break
                self.deepen()
                left = Operation(op, (left, self.arithmetic(level + (op != "**"))), token.span)
            return left

    def assignment_ahead(self) -> bool:
        return self.peek().kind == "word" and self.peek(1).key in ("=", "+=", "-=", "*=", "/=", "%=", ":")

    def _unary(self) -> Expr:
        span = self.peek().span
        if self.sees("-") and isinstance(value := self.peek(1).value, int) and self.peek(1).kind == "number":
            self.at += 2
            return self._suffixed(Literal(-value, span))
        if self.accept("-") or self.accept("~"):
            is_minus = self.peek(-1).key == "-"
            with self.nested():
                operand = self._unary()
            if is_minus:
                return Operation("-", (Literal(0, span), operand), span)
            return Operation("^", (operand, Literal(-1, span)), span)
        return self.primary()

    # Operands.

    def primary(self) -> Expr:
        with self.level():
            return self._suffixed(self._atom())

    def _suffixed(self, node: Expr) -> Expr:
        while True:
            token, following = self.peek(), self.peek(1)
            if token.key == "[" and not token.starts_line:
                self.take()
                node = Operation("item", (node, self.expression()), token.span)
                self.expect("]")
            elif (
                token.key == "." and token.glued and following.glued and following.kind == "word" and self._is_method()
            ):
                self.at += 3
                node = self.call(following, (node, *self._list(")")))
            else:
                return node
            self.deepen()

    def _is_method(self) -> bool:
        return self.peek(2).key == "(" and self.peek(2).glued and self.peek(1).key not in RESERVED_WORDS

    def _list(self, closer: str) -> tuple[Expr, ...]:
        items = []
        while not self.accept(closer):
            items.append(self.expression())
            if not self.sees(closer) and not self.accept(","):
                raise self.unexpected(f"',' or '{closer}'")
        return tuple(items)

    def call(self, name: Token, args: tuple[Expr, ...]) -> Expr:
        if name.text not in BUILTINS:
            return Call(name.text, args, name.span)
        if len(args) != (count := BUILTINS[name.text].__code__.co_argcount):
            raise BadInput(f"{name.text} takes {count} argument{'s' if count != 1 else ''}, not {len(args)}", name.span)
        return Operation(name.text, args, name.span)

    def _atom(self) -> Expr:
        token = self.peek()
        span = token.span
        if token.kind == "number":
            if token.value == 2**63 and isinstance(token.value, int):
                raise BadInput(TOO_WIDE, span)
            return Literal(self.take().value, span)
        if token.kind == "text":
            return self._text(self.take())
        if token.text in CONSTANTS or token.key in ("nothing", "infinity", "nan"):
            return Literal(CONSTANTS[self.take().key], span)
        if self.accept("("):
            inner = self.expression()
            if self.sees(","):
                raise BadInput("a tuple is outside the numeric subset of LOGOS", span)
            self.expect(")")
            return inner
        if self.accept("["):
            items = self._list("]")
            return self._empty(span) if not items and self.accept("of") else Operation("list", items, span)
        if token.key == "{":
            raise BadInput("a map or a set is outside the numeric subset of LOGOS", span)
        if token.kind != "word" or token.key in RESERVED_WORDS:
            raise self.unexpected("a value")
        if (phrase := self._phrase(span)) is not None:
            return phrase
        self.take()
        if self.sees("(") and not self.peek().starts_line and not self.sees("( decreasing"):
            self.take()
            return self.call(token, self._list(")"))
        return Name(token.text, span)

    def _empty(self, span: Span) -> Expr:
        element = self.type()
        return Empty(element._replace(rank=element.rank + 1), span)

    def _phrase(self, span: Span) -> Expr | None:
        """The operands that start with a word which could also be a name."""
        if self.accept("length of") or self.accept("the length of") or self.accept("the count of"):
            self.deepen()
            return Operation("length", (self.primary(),), span)
        if self.accept("copy of"):
            return Operation("copy", (self.expression(),), span)
        if self.sees("the") and self.peek(1).key in _NOUNS and self.peek(2).key == "of":
            op = _NOUNS[self.peek(1).key]
            self.at += 3
            self.deepen()
            left = self.arithmetic()
            self.expect("and")
            return Operation(op, (left, self._unary()), span)
        following = self.peek(1)
        names_a_type = following.kind == "word" and following.text[0].isupper() and not following.starts_line
        if (names_a_type and self.accept("new")) or (self.peek(2).kind == "word" and self.accept("a new")):
            type = self.type()
            if not type.rank:
                raise BadInput("only a Seq can be made with 'new' in the numeric subset of LOGOS", span)
            return Empty(type, span)
        if self.sees("a") and self._is_tensor():
            return self._tensor(span)
        if self.sees("item") and self.after_index(1) == "of":
            return self._item(span)
        if self.sees("items") and self.peek(1).kind != "word" and self.after_index(1) == "through":
            return self._slice(span)
        return None

    def _index(self) -> Expr:
        token = self.peek()
        if token.kind == "word":
            return Name(self.name(), token.span)
        return self._unary() if token.key == "-" else self._atom()

    def _item(self, span: Span) -> Expr:
        self.take()
        if self.peek().kind == "number" and self.peek().value == 0:
            raise BadInput("there is no item 0: indexes start at 1", self.peek().span)
        index = self._index()
        self.expect("of")
        self.deepen()
        return Operation("item", (self.primary(), index), span)

    def _slice(self, span: Span) -> Expr:
        items = self.take()
        low = self._index()
        self.expect("through")
        high = self._atom() if self.sees("length of") else self._index()
        return Operation("slice", (self.expression() if self.accept("of") else Name(items.text, span), low, high), span)

    def _is_tensor(self) -> bool:
        return (
            self.peek(1).kind != "symbol"
            and self.after_index(1) in ("by", "tensor")
            and self.peek(1).key not in _BINARY
        )

    def _tensor(self, span: Span) -> Expr:
        self.take()
        size = self._index()
        while self.accept("by"):
            self.deepen()
            size = Operation("*", (size, self._index()), span)
        self.expect("tensor of")
        return Operation("copies", (size, Literal(0.0 if self.type().element == "float" else 0, span)), span)

    def _text(self, token: Token) -> Expr:
        text, span = str(token.value), token.span
        parts: list[Expr] = []
        done = 0
        for field in _FIELD.finditer(text):
            parts.append(Literal(text[done : field.start()], span))
            done = field.end()
            if field[0] in ("{", "}"):
                raise BadInput(f"a lone '{field[0]}' in a text; write it twice for a brace", span)
            inner = span._replace(column=span.column + field.start() + 2)
            parts += [Literal(field[0][0], span)] if field[1] is None else self._field(field[1], inner)
        return Operation("text", (*parts, Literal(text[done:], span)), span) if parts else Literal(text, span)

    def _field(self, field: str, span: Span) -> list[Expr]:
        code, _, form = field.partition(":")
        if not _FORMAT.fullmatch(form):
            raise BadInput(f"unknown format '{form}'; write one like .3, >6 or $", span)
        label = code if code.rstrip().endswith("=") else ""
        parser = ExpressionParser([*line_tokens(code.rstrip().removesuffix("="), span, []), Token("end", "", "", span)])
        parser.depth = self.depth
        value = parser.expression()
        if parser.peek().kind != "end":
            raise parser.unexpected("'}'")
        return [Literal(label, span), Operation("format", (value, Literal(form, span)), span)]
