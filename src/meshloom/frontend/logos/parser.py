"""Parses LOGOS statements and functions."""

from collections.abc import Callable
from functools import lru_cache

from meshloom.errors import BadInput, Span, suggest
from meshloom.frontend.logos import syntax as s
from meshloom.frontend.logos.expressions import ExpressionParser
from meshloom.frontend.logos.lexer import sections, tokens
from meshloom.frontend.logos.stack import deep_stack
from meshloom.ir.function import Source

_UPDATES = {f"{op}=": op for op in "+-*/%"}
_ELSE_IF = dict.fromkeys(("otherwise if", "else if", "elif"), "if")
_FOREIGN = (
    "launch spawn send receive await listen connect sync mount sleep attempt simultaneously inside give inspect "
    "read write add remove merge append resolve trust check stop escape try"
)


@lru_cache(maxsize=4)
def parse(source: Source) -> s.Program:
    program = s.Program()
    with deep_stack():
        for section in sections(source):
            parser = _Parser(tokens(section))
            if section.is_main and program.main is not None:
                raise BadInput("there is a second '## Main'", section.span)
            if section.is_main:
                program.main = parser.statements()
            else:
                function = parser.definition()
                if earlier := program.functions.get(function.name):
                    raise BadInput(f"'{function.name}' is already defined on line {earlier.span.line}", function.span)
                (program.natives if function.body is None else program.functions)[function.name] = function
            if parser.peek().kind != "end":
                raise BadInput("this line is outside any function; indent it, or give it a heading", parser.peek().span)
    return program


class _Parser(ExpressionParser):
    loops = 0
    ensures: list[s.Assert] | None = None

    def definition(self) -> s.Definition:
        is_native = self.peek(1).kind == "word" and self.accept("native")
        span, name = self.peek().span, self.name()
        parameters: list[s.Parameter] = []
        while self.sees("(") or (
            self.peek().kind == "word" and self.peek(1).key == "(" and not self.peek().starts_line
        ):
            self.at += 1 + (not self.sees("("))
            while not self.accept(")"):
                parameters.append(self._parameter(parameters))
                if not self.sees(")") and not self.accept(","):
                    raise self.unexpected("',' or ')'")
        returns = self.refined_type() if self.accept("->") else None
        if self.accept("is exported") and self.accept("for"):
            self.name()
        if is_native:
            self.accept(".")
            return s.Definition(name, tuple(parameters), returns, None, (), span)
        self.ensures = []
        checks = [check for p in parameters for check in _refinement(p.name, p.type, p.span)]
        body = (*checks, *self._block())
        return s.Definition(name, tuple(parameters), returns, body, tuple(self.ensures), span)

    def _parameter(self, earlier: list[s.Parameter]) -> s.Parameter:
        span, name = self.peek().span, self.name()
        if any(parameter.name == name for parameter in earlier):
            raise BadInput(f"there are two parameters named '{name}'", span)
        if not self.accept(":"):
            raise self.unexpected(f"a type, as in '{name}: Int'")
        mutable = self.accept("mutable") or self.accept("mut")
        return s.Parameter(name, self.refined_type(), mutable, span)

    def statements(self) -> s.Statements:
        made: list[s.Stmt] = []
        while self.peek().kind not in ("dedent", "end"):
            made += self._statement()
        return tuple(made)

    def _block(self, may_share_line: bool = False) -> s.Statements:
        self.expect(":")
        with self.nested():
            if may_share_line and self.peek().kind == "word" and not self.peek().starts_line:
                return self._statement()
            if self.peek().kind != "indent":
                raise self.unexpected("an indented block")
            self.take()
            body = self.statements()
            self.take()
            return body

    def _loop_body(self) -> s.Statements:
        self.loops += 1
        body = self._block()
        self.loops -= 1
        return body

    def _statement(self) -> s.Statements:
        token = self.peek()
        if token.kind != "word":
            raise self.unexpected("a statement")
        read = _STATEMENTS.get(token.key)
        is_name = self.assignment_ahead() or (self.peek(1).key in ("(", "[", ".") and self.peek(1).glued)
        if read and (not is_name or token.key in _ALWAYS_KEYWORDS):
            self.take()
            made = read(self, token.span)
        else:
            made = self._bare(token.span)
        self.accept(".")
        return made

    def _bare(self, span: Span) -> s.Statements:
        """An assignment or a call, which start with no keyword."""
        first = self.peek()
        if first.key in ("otherwise", "else", "elif"):
            raise BadInput(f"'{first.text}' has no If at its indentation", span)
        if self.peek(1).key == ":":
            return self._let(span)
        target = self.primary()
        if op := self.accept_any(_UPDATES):
            return (s.Set(self._checked(target), s.Operation(op, (target, self.expression()), span), False, span),)
        if self.accept("="):
            return (s.Set(self._checked(target), self.expression(), True, span),)
        if isinstance(target, s.Call) or (isinstance(target, s.Operation) and target.op != "item"):
            return (s.Do(target, span),)
        if first.key == "continue":
            raise BadInput("LOGOS has no Continue; put the rest of the iteration under an If", span)
        if first.key in _FOREIGN.split():
            raise BadInput(f"the statement '{first.text}' is outside the numeric subset of LOGOS", span)
        hint = suggest(first.text, [word.title() for word in _STATEMENTS])
        hint = hint if hint.startswith("did") else "prose needs a heading of its own, such as '## Note'"
        raise BadInput(f"'{first.text}' does not start a statement; {hint}", span)

    def _checked(self, target: s.Expr) -> s.Expr:
        if s.place(target) is None:
            raise BadInput("only a variable, or an item of one, can be changed", target.span)
        return target

    def _target(self) -> s.Expr:
        return self._checked(self.primary())

    def _let(self, span: Span) -> s.Statements:
        if self.peek(1).kind == "word" and self.peek(1).key != "be" and not self.accept("mutable"):
            self.accept("mut")
        name = self.name()
        type = self.refined_type() if self.accept(":") else None
        if not self.accept("be") and not self.accept("="):
            raise self.unexpected("'be'")
        value = self.expression()
        if self.accept("with capacity"):
            self.expression()
        return s.Let(name, value, type, span), *_refinement(name, type, span)

    def _set(self, span: Span) -> s.Statements:
        target = self._target()
        if self.accept("at"):
            target = s.Operation("item", (target, self.arithmetic()), span)
        self.expect("to")
        return (s.Set(target, self.expression(), False, span),)

    def _step(self, span: Span) -> s.Statements:
        op, target = "+" if self.peek(-1).key == "increase" else "-", self._target()
        self.expect("by")
        return (s.Set(target, s.Operation(op, (target, self.expression()), span), False, span),)

    def _swap(self, span: Span) -> s.Statements:
        one = self._target()
        self.expect("and")
        return (s.Swap(one, self._target(), span),)

    def _push(self, span: Span) -> s.Statements:
        values = [self.expression()]
        while self.accept(","):
            values.append(self.expression())
        self.expect("to")
        target = self._target()
        return tuple(s.Push(value, target, span._replace(column=span.column + at)) for at, value in enumerate(values))

    def _pop(self, span: Span) -> s.Statements:
        self.expect("from")
        return (s.Pop(self._target(), self.name() if self.accept("into") else None, span),)

    def _if(self, span: Span) -> s.Statements:
        condition = self.expression()
        self.accept("then")
        then, otherwise = self._block(may_share_line=True), s.Statements()
        later = self.peek().span
        if self.accept_any(_ELSE_IF):
            with self.nested():
                otherwise = self._if(later)
        elif self.accept("otherwise") or self.accept("else"):
            otherwise = self._block(may_share_line=True)
        return (s.If(condition, then, otherwise, span),)

    def _while(self, span: Span) -> s.Statements:
        condition = self.expression()
        if self.accept("( decreasing"):
            self.expression()
            self.expect(")")
        return (s.While(condition, self._loop_body(), span),)

    def _repeat(self, span: Span) -> s.Statements:
        if self.sees("forever :"):
            self.take()
            return (s.While(s.Literal(True, span), self._loop_body(), span),)
        self.accept("for")
        if self.peek(2).key in ("in", "from"):
            self.accept("each")
        name = self.name()
        if self.accept("in"):
            return (s.Each(name, self.expression(), self._loop_body(), span),)
        if not self.accept("from"):
            raise self.unexpected("'from' or 'in'")
        low = self.expression()
        self.expect("to")
        return (s.Count(name, low, self.expression(), self._loop_body(), span),)

    def _break(self, span: Span) -> s.Statements:
        if not self.loops:
            raise BadInput("there is no loop here to Break out of", span)
        return (s.Break(span),)

    def _return(self, span: Span) -> s.Statements:
        following = self.peek()
        is_bare = following.key in (".", "if") or following.kind in ("dedent", "end") or following.starts_line
        leave = s.Return(None if is_bare else self.expression(), span)
        if not self.peek().starts_line and self.accept("if"):
            return (s.If(self.expression(), (leave,), (), span),)
        return (leave,)

    def _show(self, span: Span) -> s.Statements:
        return (s.Show(self.expression(), span),)

    def _assert(self, span: Span) -> s.Statements:
        self.accept("that")
        return (s.Assert(self.expression(), span),)

    def _ensures(self, span: Span) -> s.Statements:
        if self.ensures is None:
            raise BadInput("Ensures belongs in a function; write 'Assert that'", span)
        self.accept("that")
        self.ensures.append(s.Assert(self.expression(), span))
        return ()

    def _call(self, span: Span) -> s.Statements:
        token, args = self.peek(), []
        self.name()
        if self.accept("with"):
            args.append(self.comparison())
            while self.accept(", and") or self.accept(",") or self.accept("and"):
                args.append(self.comparison())
        return (s.Do(self.call(token, tuple(args)), span),)


def _refinement(name: str, type: s.Type | None, span: Span) -> s.Statements:
    """The check of `Int where n > 0`. The condition may call the value `it`."""
    if type is None or type.refinement is None:
        return ()
    check = (s.Let("it", s.Name(name, span), None, span), s.Assert(type.refinement, span))
    return (s.If(s.Literal(True, span), check, (), span),)


_STATEMENTS: dict[str, Callable[[_Parser, Span], s.Statements]] = {
    "let": _Parser._let,
    "mut": _Parser._let,
    "set": _Parser._set,
    "increase": _Parser._step,
    "decrease": _Parser._step,
    "swap": _Parser._swap,
    "push": _Parser._push,
    "pop": _Parser._pop,
    "if": _Parser._if,
    "while": _Parser._while,
    "repeat": _Parser._repeat,
    "for": _Parser._repeat,
    "break": _Parser._break,
    "return": _Parser._return,
    "show": _Parser._show,
    "assert": _Parser._assert,
    "require": _Parser._assert,
    "requires": _Parser._assert,
    "ensures": _Parser._ensures,
    "call": _Parser._call,
}
_ALWAYS_KEYWORDS = {"let", "set", "if", "while", "repeat", "break", "return", "show", "push"}
