"""From a summary to a verdict. This part is the same for every family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from meshloom.ir.function import Function
from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.cases import equal
from meshloom.verify.equivalence.execution import summarise
from meshloom.verify.equivalence.induction import Obligation, obligations
from meshloom.verify.equivalence.summary import Summary, all_loops, inputs_of, observed_names
from meshloom.verify.findings import Findings, Undecided

TOPIC = "equivalence: "
"""How each finding of this module starts."""


@dataclass(frozen=True)
class Claim:
    """A design, read back as `summary`, computes `function`. With `flat` it names an element by its address."""

    terms: Terms
    function: Function
    summary: Summary
    flat: bool = False

    def obligations(self) -> list[Obligation]:
        return obligations(self.terms, self.function, self.summary, self.flat)


def claim_of(
    source: Function,
    readback: Function,
    width: int,
    *,
    fixed: Mapping[str, int] | None = None,
    numbers: Sequence[int] | None = None,
    flat: bool = False,
) -> Claim:
    """The claim for a design that was read back as a function, with the source's names for parameters, arrays,
    results and carried variables. `numbers` has the source's number for each of its loops, if some are left out."""
    terms = Terms(width)
    summary = summarise(terms, readback, inputs_of(terms, source, fixed or {}), observed_names(source), flat)
    for loop in all_loops(summary.body):
        loop.number = numbers[loop.number] if numbers else loop.number
    return Claim(terms, source, summary, flat)


def decide(claim: Claim, findings: Findings) -> None:
    """Proves a claim, refutes it with arguments that replay, or leaves it unknown."""
    terms = claim.terms
    findings.width = terms.width
    try:
        for each in claim.obligations():
            findings.steps += 1
            sides = filter(None, [each.gathered, (each.source, each.design)])
            if not any(equal(terms, *pair, each.given, each.reorder) for pair in sides):
                raise Undecided(f"{each.what} is {each.design} in the design, and {each.source} in the source")
    except Undecided as doubt:
        from meshloom.verify.equivalence.replay import find_difference

        if difference := find_difference(terms, claim.function, claim.summary, claim.flat):
            findings.refute(f"{TOPIC}{difference.what}", difference.arguments)
        else:
            findings.unknown(f"{TOPIC}{doubt}"[:400])
        return
    findings.steps += len(terms.rewrites)
    findings.vars += terms.symbol_count
    loops = sum(1 for _ in all_loops(claim.summary.body))
    induction = f", by induction over {loops} loop{'s' if loops > 1 else ''}" if loops else ""
    findings.prove(f"{TOPIC}every result equals the source's for all inputs{induction}")
    _assume(claim, findings)


def _assume(claim: Claim, findings: Findings) -> None:
    terms, inputs = claim.terms, claim.summary.inputs
    findings.assume("the front end read the source rightly")
    findings.assume(f"the source ends without an error, and its integers fit {terms.width} bits")
    findings.assume(f"an intermediate of the design that does not fit {terms.width} bits stops the run")
    for scalar in claim.function.scalars:
        if inputs[scalar.name].op == "const":
            findings.assume(f"'{scalar.name}' is {inputs[scalar.name].data}, which the design's sizes have built in")
    if any(term.sort == "float" for term in terms.table):
        findings.assume("float operations are opaque: the same operation on the same operands gives the same value")
    for assumption in terms.assumed:
        findings.assume(assumption)
