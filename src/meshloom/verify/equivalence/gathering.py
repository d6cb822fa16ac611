"""Whether a term is op(s, x) for an x that does not depend on s, seen from its structure and with no case split."""

from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.terms import Term, reachable

_IDEMPOTENT = ("and", "or", "min", "max", "fmin", "fmax")


def element_of(terms: Terms, term: Term, carried: Term, op: str) -> Term | None:
    """The x, up to the order of `op`, if the term has that form. It is the term at op's identity."""
    gathering = {carried, terms.zero} if op == "mul" else {carried}
    for node in reachable([term], carried.symbols):
        if _gathers(terms, node, carried, op, gathering):
            gathering.add(node)
    return terms.substitute(term, {carried: terms.identity(op)}) if term in gathering else None


def _gathers(terms: Terms, node: Term, carried: Term, op: str, gathering: set[Term]) -> bool:
    """Whether a node has the form, given the earlier nodes that do."""
    dependent = [arg for arg in node.args if arg.mentions(carried)]
    if not gathering.issuperset(dependent):
        return False
    if node.op == "select":
        return not node.args[0].mentions(carried) and gathering.issuperset(node.args[1:])
    if node.op != "poly":
        return node.op == op and (len(dependent) == 1 or op in _IDEMPOTENT)
    if op == "mul":
        return all(sum(terms.table[atom] in dependent for atom in monomial) == 1 for monomial in node.data)
    summands = [item for item in node.data.items() if dependent[0].number in item[0]]
    return op == "add" and len(dependent) == 1 and summands == [((dependent[0].number,), 1)]
