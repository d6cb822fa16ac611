"""The user's options in the chip's terms. Each is obeyed or refused."""

from typing import NamedTuple

from meshloom.cost.tensix.problem import TensixProblem
from meshloom.design.tensix import Pair
from meshloom.errors import BadInput, Refused, exhausted, suggest
from meshloom.ir.gemm import Gemm
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Dataflow, Fidelity, Options
from meshloom.target.tensix import TILE, Tensix, full_fidelity, tiles

MAX_INT8_DEPTH = (2**31 - 1) // 127**2
"""The longest sum of int8 products that cannot saturate the accumulator."""

MAX_RUNTIME_ARGS = 11
"""Three tensors' addresses, an origin, and a multicast's corners and count."""

_OPERANDS = (Precision.Bf16, Precision.Bfp8, Precision.Bfp4, Precision.Int8)
_FLOAT_RESULTS = (Precision.Bf16, Precision.Bfp8, Precision.Bfp4, Precision.Fp32)


class Request(NamedTuple):
    """Sizes count tiles. What is None the search chooses."""

    problem: TensixProblem
    fidelity: Fidelity
    accumulator: Precision
    block: Pair | None
    chunk: int | None
    subblock: Pair | None
    cores: int | None


def read_request(gemm: Gemm, target: Tensix, options: Options) -> Request:
    problem = TensixProblem.of(gemm, options.tier)
    _check_formats(gemm, problem, options)
    check_unused(options, problem.a.is_float)
    _check_memory(problem, target, options)
    accumulator = Precision.Bf16 if options.acc else gemm.accumulator.interm_precision
    block = chunk = None
    if options.tile:
        block = in_tiles(options.tile[0], gemm.m, "tile"), in_tiles(options.tile[-1], gemm.n, "tile")
    if options.tile_k:
        chunk = in_tiles(options.tile_k, gemm.k, "tile-k")
    if options.subblock:
        _check_subblock(options.subblock, block, target.dst_tiles(accumulator))
    if options.par and options.par > target.cores:
        raise exhausted(f"--par {options.par}", "cores", options.par, target.cores)
    if target.core.runtime_args < MAX_RUNTIME_ARGS:
        raise exhausted("a movement kernel", "run-time arguments", MAX_RUNTIME_ARGS, target.core.runtime_args)
    fidelity = options.fidelity or target.safe_fidelity(full_fidelity(problem.a, problem.b), accumulator)
    return Request(problem, fidelity, accumulator, block, chunk, options.subblock, options.par)


def _check_formats(gemm: Gemm, problem: TensixProblem, options: Options) -> None:
    a, b, c = problem.a, problem.b, problem.c
    if lacking := sorted({f"Precision({each.name})" for each in (a, b) if each not in _OPERANDS}):
        raise Refused(f"a Tensix core multiplies only {', '.join(_OPERANDS)}", lacking)
    if a.is_float != b.is_float:
        raise Refused(f"a Tensix core cannot multiply {a} by {b}", [f"Precision({a.name} x {b.name})"])
    results = _FLOAT_RESULTS if a.is_float else (Precision.Int32,)
    if c not in results:
        raise Refused(f"a product of {a} is stored as {' or '.join(results)}, not {c}", [f"Precision({c.name})"])
    if a.is_float:
        return
    if options.acc or options.fidelity not in (None, "hifi4"):
        option = "--acc native" if options.acc else f"--fidelity {options.fidelity}"
        raise Refused(f"{option} would make an int8 product inexact", [option])
    if gemm.k > MAX_INT8_DEPTH:
        raise exhausted("an exact int8 product", "terms in an int32 sum", gemm.k, MAX_INT8_DEPTH)


def check_unused(options: Options, floats: bool) -> None:
    for given, option, reason in (
        (options.lanes, "--lanes", "it multiplies whole 32x32 tiles"),
        (options.dataflow not in (None, Dataflow.OutputStationary), "--dataflow", "it is output-stationary"),
        (options.ordered_floats and floats, "--ordered-floats", "its matrix unit adds in its own order"),
        (options.sites or options.reserved, "pinned or reserved sites", "its multicasts need whole rectangles"),
    ):
        if given:
            raise Refused(f"a Tensix core cannot obey {option}: {reason}", [option])


def _check_memory(problem: TensixProblem, target: Tensix, options: Options) -> None:
    extents = problem.extents
    for name, tier in options.tier.items():
        if name not in extents:
            raise BadInput(f"--tier names no operand '{name}'; {suggest(name, extents)}", field="tier")
        if tier not in target.tiers:
            raise Refused(f"{target.name} has no {tier}", [f"MemTier({tier.title()})"])
    sizes = {name: problem.bytes(name) for name in extents}
    in_l1 = sum(sizes[name] for name in problem.sharded)
    for resource, needed, available in (
        ("L1 bytes", in_l1, target.sram_bytes),
        ("DRAM bytes", sum(sizes.values()) - in_l1, target.dram.bytes),
    ):
        if needed > available:
            raise exhausted("the product's storage", resource, needed, available)


def in_tiles(elements: int, dimension: int, option: str) -> int:
    if elements < dimension and elements % TILE:
        raise Refused(f"--{option} {elements} is not a multiple of the {TILE}-element tile", [f"--{option} {elements}"])
    return tiles(min(elements, dimension))


def _check_subblock(subblock: Pair, block: Pair | None, capacity: int) -> None:
    name = f"--subblock {subblock[0]}x{subblock[1]}"
    if subblock[0] * subblock[1] > capacity:
        raise exhausted(name, "DST tiles", subblock[0] * subblock[1], capacity)
    if block and (block[0] % subblock[0] or block[1] % subblock[1]):
        raise Refused(f"{name} does not divide a block of {block[0]}x{block[1]} tiles", [name])
