"""Decides whether two terms are equal where their normal forms differ, by splitting on the conditions in them."""

from collections import Counter
from collections.abc import Iterator

from meshloom.verify.equivalence.algebra import Terms, conjuncts
from meshloom.verify.equivalence.terms import Term, reachable

MAX_VISITS = 60_000

Equalities = dict[Term, Term]
"""What some terms equal in the case at hand: 0 or 1 for a condition, and the other side for one of an equation."""

_EXTREMES = {"min": "lt", "max": "lt", "fmin": "flt", "fmax": "flt"}


def equal(terms: Terms, a: Term, b: Term, given: Term | None = None, reorder: str | None = None) -> bool:
    """True only if a = b wherever `given` holds. False says no more than that no proof was found within the budget.

    With `reorder`, a float operation, the operands of an outermost chain of it may come in any order.
    """
    if a.sort != b.sort:
        return False
    cases: list[tuple[Term, Term, Term, Equalities]] = [(a, b, given or terms.one, {})]
    visits = 0
    while cases:
        a, b, given, facts = cases.pop()
        if a is b:
            continue
        if facts:
            nodes = reachable([a, b, given])
            visits += len(nodes)
            values = _under(terms, nodes, facts)
            a, b, given = values[a], values[b], values[given]
        if a is b or given is terms.zero or (reorder and _chain(a, reorder) == _chain(b, reorder)):
            continue
        condition = _condition(terms, a, b, given, facts)
        if condition is None or visits > MAX_VISITS:
            return False
        cases += [(a, b, given, _extended(terms, facts, condition, holds)) for holds in (False, True)]
    return True


def _chain(term: Term, op: str) -> Counter[Term]:
    """The operands of a tree of one operation, each with how often it is taken."""
    counts = Counter({term: 1})
    for node in reversed(reachable([term])):
        if node.op == op and node in counts:
            times = counts.pop(node)
            for arg in node.args:
                counts[arg] += times
    return counts


def _extended(terms: Terms, facts: Equalities, condition: Term, holds: bool) -> Equalities:
    """An equation rewrites the terms, so the conditions that are already decided are rewritten with them."""
    implied = _implied(terms, condition, holds)
    if not holds or condition.op != "eq":
        return facts | implied
    decided = [term for term, value in facts.items() if value.op == "const" and term.is_truth]
    values = _under(terms, reachable(decided), implied)
    restated = {values[term]: facts[term] for term in decided if values[term].op == term.op}
    return restated | facts | implied


def _implied(terms: Terms, condition: Term, holds: bool) -> Equalities:
    """A condition's value, with what follows from it at once."""
    facts = {condition: terms.const(int(holds))}
    if holds and condition.op == "eq":
        gap = condition.args[0]
        newest = gap.args[-1] if gap.op == "poly" else gap
        if (sign := terms.polynomial(gap).get((newest.number,))) in (1, -1):
            facts[newest] = terms.add(newest, gap, -sign)
    if holds and condition.op in ("lt", "flt"):
        a, b = condition.args
        for excluded in (terms.apply(condition.op, b, a), terms.apply("eq" if a.sort == "int" else "feq", a, b)):
            if excluded.op == "poly":
                if (opposite := terms.negation(excluded)).op != "poly":
                    facts.setdefault(opposite, terms.one)
            elif excluded.op != "const":
                facts.setdefault(excluded, terms.zero)
    return facts


def _under(terms: Terms, nodes: list[Term], facts: Equalities) -> dict[Term, Term]:
    values: dict[Term, Term] = {}
    for node in nodes:
        value = facts.get(node) or terms.rebuilt(node, tuple(values[arg] for arg in node.args))
        if value.op in _EXTREMES:
            value = _extreme(terms, value, facts)
        values[node] = _known(terms, value, facts)
    return values


def _known(terms: Terms, term: Term, facts: Equalities) -> Term:
    if term.op == "poly" and term.is_truth and (opposite := facts.get(terms.negation(term))):
        return terms.negation(opposite)
    return facts.get(term, term)


def _extreme(terms: Terms, term: Term, facts: Equalities) -> Term:
    """A min or a max, without the operands that the facts rule out."""
    kept = list(term.args)
    for a, b in _pairs(term):
        below = _known(terms, terms.apply(_EXTREMES[term.op], a, b), facts)
        if below.op == "const" and a in kept and b in kept:
            kept.remove(b if bool(below.data) == term.op.endswith("min") else a)
    return kept[0] if len(kept) == 1 else terms.rebuilt(term, tuple(kept))


def _pairs(term: Term) -> Iterator[tuple[Term, Term]]:
    return ((a, b) for a in term.args for b in term.args if a is not b)


def _condition(terms: Terms, a: Term, b: Term, given: Term, facts: Equalities) -> Term | None:
    """What to split on: what is given, or else a condition of the first term that only one side has."""
    for part in conjuncts(given):
        if (literal := terms.negation(part) if part.op == "poly" else part).op not in ("poly", "const", "all"):
            return literal
    left, right = set(reachable([a])), set(reachable([b]))
    lone = sorted(left ^ right, key=lambda term: term.number)
    for node in lone:
        for candidate in (node, *node.args):
            if candidate.is_truth and candidate.op != "const" and (atom := _innermost(candidate, facts)):
                return atom
    for node in lone:
        for x, y in _pairs(node) if node.op in _EXTREMES else ():
            if atom := _innermost(terms.apply(_EXTREMES[node.op], x, y), facts):
                return atom
    return next(filter(None, (_innermost(term, facts) for term in (given, a, b) if term.is_truth)), None)


def _innermost(condition: Term, facts: Equalities) -> Term | None:
    """An undecided comparison, or other atom, that a condition is made of."""
    stack, seen = [condition], {condition}
    while stack:
        term = stack.pop()
        if term.op in ("all", "poly"):
            stack += [arg for arg in term.args if arg not in seen]
            seen.update(term.args)
        elif term.is_truth and term.op != "const" and term not in facts:
            return term
    return None
