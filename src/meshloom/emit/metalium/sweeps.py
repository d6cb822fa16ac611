"""Prints the program of a group's compute engine: a function for each sweep."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from meshloom.design.access import Affine
from meshloom.design.design import Design
from meshloom.design.engines import EngineProgram
from meshloom.design.program import Op, counted, leaves
from meshloom.design.tensix import Math
from meshloom.design.tensix_groups import (
    ByRow,
    Contract,
    DstSweep,
    Fill,
    FloatImmediate,
    Hide,
    Mask,
    Reduce,
    Subblocks,
    TileStep,
    Unpack,
    Vector,
    subblocks,
)
from meshloom.design.tensix_storage import slot_tiles
from meshloom.emit.metalium import vector
from meshloom.emit.metalium.printer import Printer, for_loop, indented
from meshloom.ir.graph import Graph
from meshloom.ir.precision import Precision
from meshloom.target.tensix import TILE, Tensix

_HEADERS = ("common", "compute_kernel_api", "compute_kernel_hw_startup", "tile_move_copy")
_SPREADS = {"column": "COL", "element": "SCALAR"}
_POOLS = {"fadd": "SUM", "fmax": "MAX", "fmin": "MIN"}
_REUSE = "<EltwiseBinaryReuseDestType::DEST_TO_SRCA>"
_TILIZE = """
    // Brings one tile of a slot in row-major order into DST. Its rows are `pitch` tiles long.
    inline void NAME(uint32_t source, uint32_t pitch, uint32_t row, uint32_t col, uint32_t dst) {
    #ifdef ARCH_BLACKHOLE
        UNPACK((llk_unpack_tilize(source, row * pitch * 32 + col)));
    #else
        UNPACK((llk_unpack_tilize(source, row * pitch * 32 + col, pitch)));
    #endif
        MATH((llk_math_eltwise_unary_datacopy<DataCopyType::A2D, DST_ACCUM_MODE>(dst, source)));
    }
"""


class _StepLines(NamedTuple):
    """Those that set the units up for a step, those that `work` on a subblock, and those that put the units back."""

    prepare: list[str]
    work: list[str]
    restore: Sequence[str] = ()


class SweepPrinter(Printer):
    """In a sweep, tile t of a subblock is at (`row`, `col`) of the slot, and in register r it is tile r * area + t."""

    def __init__(
        self, program: EngineProgram, design: Design, scalars: Mapping[str, float], arguments: tuple[str, ...]
    ) -> None:
        super().__init__(program, design, scalars)
        assert isinstance(design.target, Tensix) and isinstance(design.workload, Graph)
        self._dst_tiles, self._arguments = design.target.dst_tiles(Precision.Fp32), arguments
        self.include_compute(*_HEADERS)
        self._swept = self._part = 1, 1
        self._narrow = {
            op.buffer: Affine(0, tuple((name, 1) for name in counts))
            for op, counts in counted(program.ops, {})
            if isinstance(op, DstSweep) and not self.spacings[op.buffer][1]
        }
        """For a buffer whose pointer stays at the start of a flat shard, the number of the slot across it."""
        self._cb, self._shapes = "", {name: slot_tiles(each.shape) for name, each in self.buffers.items()}

    def print(self) -> str:
        main = [*self.arguments(self._arguments), *self.lines(self.program.ops)]
        return self.source("Makes each block in one sweep through DST.", main)

    def operation(self, op: Op) -> list[str]:
        if isinstance(op, Math):
            first = self.cb(next(each.buffer for each in leaves(self.program.ops) if isinstance(each, DstSweep)))
            return [f"compute_kernel_hw_startup({first}, {first}, {first});", f"copy_init({first});", ""]
        assert isinstance(op, DstSweep)
        body = "\n".join(indented(self._sweep(op)))
        masks = [mask for step in op.steps if isinstance(mask := getattr(step, "mask", step), Mask)]
        places = [mask.block for mask in masks] + [self._narrow.get(op.buffer, Affine())]
        places += [corner for step in op.steps if isinstance(step, Hide) for corner, *_ in step.planes(TILE, TILE)]
        counters = list(dict.fromkeys(name for each in places for name in each.unknowns if not name.startswith("$")))
        parameters = ", ".join(f"uint32_t {name}" for name in counters)
        name = self.helper(
            f"make_{op.buffer}" + f"_{op.piece}" * (op.pieces > 1), f"inline void NAME({parameters}) {{\n{body}\n}}"
        )
        return [f"{name}({', '.join(counters)});"]

    def _pitch(self, buffer: str) -> int:
        return self.spacings[buffer][0]

    def _sweep(self, op: DstSweep) -> list[str]:
        slot = self._shapes[op.buffer]
        self._swept, self._cb = op.swept(slot), self.cb(op.buffer)
        lines = [line for each in subblocks(op, slot, self._dst_tiles) for line in self._subblocks(op, each)]
        if op.accumulate:
            lines = ["pack_reconfig_l1_acc(1);", *lines, "pack_reconfig_l1_acc(0);"]
        if op.relu:
            clamp = f"max_threshold({op.ceiling.bits >> 16:#x} /* {op.ceiling.value:g} */)" if op.ceiling else "zero()"
            lines = [f"pack_relu_config(ReluConfig::{clamp});", *lines, "pack_relu_config(ReluConfig::none());"]
        return [f"pack_reconfig_data_format({self._cb});", *lines]

    def _subblocks(self, op: DstSweep, each: Subblocks) -> list[str]:
        self._part = each.shape
        steps, packer = [self._step(step) for step in op.steps], self._packer(op)
        outer, making = _StepLines([], []), [line for step in steps for part in step for line in part]
        if op.prepares_once(self._shapes):
            vectors = {
                own.prepare[0]: None for step, own in zip(op.steps, steps, strict=True) if isinstance(step, Vector)
            }
            outer = steps[0]._replace(prepare=[*steps[0].prepare, *vectors])
            making = [line for step in steps for line in step.work]
        block = ["tile_regs_acquire();", *making, "tile_regs_commit();", "tile_regs_wait();", *packer.work]
        block.append("tile_regs_release();")
        for counter, starts in (("col", each.columns), ("row", each.rows)):
            block = for_loop(counter, starts.stop, block, starts.step, starts.start)
        return [*outer.prepare, *packer.prepare, *block, *packer.restore, *outer.restore]

    def _packer(self, op: DstSweep) -> _StepLines:
        (height, width), (rows, columns), cb = self._part, self._swept, self._cb
        if op.flatten:
            self.include_compute("pack_untilize")
            plane = op.plane // TILE or self._pitch(op.buffer)
            place = f"row * 32 * {plane} + col"
            if plane < columns:
                place = f"(col / {plane} * {rows} + row) * 32 * {plane} + col % {plane}"
            elif op.buffer in self._narrow:
                place += f" + ({self.address(self._narrow[op.buffer])}) * {columns}"
            sides, first = f"<{width}, {plane}>", f"({place}) / {width}"
            packing = f"pack_untilize_dest{sides}({cb}, {height}, {first});"
            return _StepLines([f"pack_untilize_dest_init{sides}({cb});"], [packing], [f"pack_untilize_uninit({cb});"])
        tile = self._tile(self._pitch(op.buffer), 1) + f" + {op.piece * columns}" * bool(op.piece)
        packing = f"pack_tile</*out_of_order_output=*/true>(t, {cb}, {tile});"
        last = [step.buffer for step in op.steps if isinstance(step, Unpack) and step.mode == "tilize"][-1:]
        return _StepLines([], self._each(packing), [f"tilize_uninit({self.cb(each)}, {cb});" for each in last])

    def _step(self, step: TileStep) -> _StepLines:
        own = self._dst(step.register)
        match step:
            case Fill(_, value):
                self.include_compute("eltwise_unary/fill")
                return _StepLines(["fill_tile_init();"], self._each(f"fill_tile_bitcast({own}, {self._bits(value)});"))
            case Unpack():
                return self._unpack(step)
            case Vector(op, _, operands):
                given = [self._dst(each) if isinstance(each, int) else self._number(each) for each in operands]
                header, prepare, call = vector.calls(op, given, own)
                self.include_compute(header)
                self._define(call)
                return _StepLines([prepare], self._each(call))
            case Mask():
                masking = self._mask(step, own, self._swept[step.axis], self._places()[step.axis])
                return _StepLines([vector.OWN_INIT], self._each(masking))
            case Hide():
                return _StepLines([vector.OWN_INIT], [line for call in self._hide(step) for line in self._each(call)])
            case Contract():
                return self._contract(step)
            case ByRow():
                return self._by_row(step)
            case Reduce():
                return _StepLines([], self._reduce(step))

    def _unpack(self, step: Unpack) -> _StepLines:
        cb, own, columns = self.cb(step.buffer), self._dst(step.register), self._pitch(step.buffer)
        formats, tile = (
            f"reconfig_data_format({cb}, {cb});",
            self._tile(columns * (self._shapes[step.buffer][0] > 1), 1),
        )
        if step.add:
            self.include_compute("eltwise_binary")
            adding = self._each(f"add_reuse_dest_tiles{_REUSE}({cb}, {tile}, {own});")
            return _StepLines([formats, f"add_reuse_dest_init{_REUSE}({cb});"], adding)
        if step.minus:
            self.include_compute("bcast")
            both, first = f"{cb}, {self.cb(step.minus)}", self._tile(self._pitch(step.minus), 0)
            subtracting = self._each(f"sub_tiles_bcast_cols({both}, {tile}, {first}, {own});")
            return _StepLines([f"reconfig_data_format({both});", f"sub_bcast_cols_init({both});"], subtracting)
        if step.mode == "copy":
            return _StepLines([formats, f"copy_init({cb});"], self._each(f"copy_tile({cb}, {tile}, {own});"))
        if step.mode == "tilize":
            self.include_compute("tilize")
            (rows, width), (row, col) = self._swept, self._places()
            plane = step.plane // TILE or width
            pitch = self._shapes[step.buffer][1] * plane // width
            place = f"({col}) / {plane} * {rows} + {row}, ({col}) % {plane}" if plane < width else f"{row}, {col}"
            tilizing = self._each(f"{self.helper('tilize_tile', _TILIZE)}({cb}, {pitch}, {place}, {own});")
            return _StepLines([formats, f"tilize_init({cb}, {pitch}, {self._cb});"], tilizing)
        if step.mode == "transpose":
            self.include_compute("transpose")
            transposing = self._each(f"transpose_tile({cb}, {self._tile(1, columns)}, {own});")
            return _StepLines([formats, f"transpose_init({cb});"], transposing)
        self.include_compute("bcast")
        kind, tile = f"<BroadcastType::{_SPREADS[step.mode]}>", self._tile(columns * (step.mode == "column"), 0)
        spreading = self._each(f"unary_bcast{kind}({cb}, {tile}, {own});")
        return _StepLines([formats, f"unary_bcast_init{kind}({cb});"], spreading, [f"unary_bcast_uninit{kind}({cb});"])

    def _contract(self, step: Contract) -> _StepLines:
        self.include_compute("matmul")
        (height, width), pitch, lines = self._part, self._pitch(step.a), []
        sides, first = f"/*transpose=*/0, {width}, {height}, {pitch}", step.register * height * width
        pairs = step.pairs(self._shapes)
        depth = step.depth(self._shapes) // len(pairs)
        for half, (a, b) in enumerate(pairs):
            down, across = (f"(k + {depth})" if half and each != step.rest else "k" for each in (b, a))
            places = f"row * {pitch} + {across}, {down} * {self._pitch(b)} + col"
            lines += for_loop("k", depth, [f"matmul_block({self.cb(a)}, {self.cb(b)}, {places}, {first}, {sides});"])
        a, b = self.cb(step.a), self.cb(step.b)
        return _StepLines([f"reconfig_data_format({b}, {a});", f"matmul_block_init({a}, {b}, {sides});"], lines)

    def _by_row(self, step: ByRow) -> _StepLines:
        self.include_compute("bcast")
        both, name = f"{self.cb(step.a)}, {self.cb(step.b)}", step.op[1:]
        tile = "0" if self._shapes[step.a] == (1, 1) else self._tile(self._pitch(step.a), 1)
        call = f"{name}_tiles_bcast_rows({both}, {tile}, {self._tile(0, 1)}, {self._dst(step.register)});"
        return _StepLines([f"reconfig_data_format({both});", f"{name}_bcast_rows_init({both});"], self._each(call))

    def _reduce(self, step: Reduce) -> list[str]:
        """The tiles are folded into one, the last first since only it has padding, and then that tile's elements."""
        cb, shape, own = self.cb(step.buffer), self._shapes[step.buffer], str(step.register)
        length, spare = shape[step.axis], str(step.register + 1)
        tile = f"row * {self._pitch(step.buffer)} + K" if step.axis else f"K * {self._pitch(step.buffer)} + col"
        lines = [
            f"reconfig_data_format({cb}, {cb});",
            f"copy_init({cb});",
            f"copy_tile({cb}, {tile.replace('K', str(length - 1))}, {own});",
        ]
        if step.mask:
            lines += [vector.OWN_INIT, self._mask(step.mask, own, length, str(length - 1))]
        if length > 1:
            header, prepare, call = vector.calls(step.op, [own, spare], own)
            self.include_compute(header)
            self._define(call)
            lines += [
                prepare,
                *for_loop("k", length - 1, [f"copy_tile({cb}, {tile.replace('K', 'k')}, {spare});", call]),
            ]
        kind = f"PoolType::{_POOLS[step.op]}, DataFormat::Float32"
        return [
            *lines,
            f"sfpu_reduce_init<{kind}>();",
            f"sfpu_reduce<{kind}, ReduceDim::REDUCE_{'ROW' if step.axis else 'COL'}>({own});",
        ]

    def _mask(self, mask: Mask, register: str, side: int, tile: str) -> str:
        """`tile` is the place along the axis in a block of `side` tiles."""
        start = f"({self.address(mask.block)}) * {side} + {tile}" if mask.block.terms else tile
        corner = f"{mask.length - 1} - 32 * int32_t({start})"
        return self._masking(register, corner, mask.axis - 1, -mask.axis, mask.value)

    def _hide(self, step: Hide) -> Iterator[str]:
        for first, *steps in step.planes(*(side * TILE for side in self._swept)):
            moved = (f" {'-+'[by > 0]} 32 * int32_t({at})" for by, at in zip(steps, self._places(), strict=True) if by)
            yield self._masking(
                self._dst(step.register), self.signed(first) + "".join(moved), steps[0], steps[1], step.value
            )

    def _masking(self, register: str, corner: str, down: int, across: int, value: FloatImmediate) -> str:
        self._define(call := f"mask_tile<{down}, {across}>({register}, {corner}, {self._bits(value)});")
        return call

    def _define(self, call: str) -> None:
        for name, code in vector.OWN.items():
            if call.startswith(name) or f" {name}(" in call:
                self.include_compute("eltwise_unary/fill")
                self.helper(name, code)

    def _each(self, call: str) -> list[str]:
        return for_loop("t", self._part[0] * self._part[1], [call])

    def _places(self) -> tuple[str, str]:
        height, width = self._part
        return "row" + f" + t / {width}".removesuffix(" / 1") * (height > 1), "col" + f" + t % {width}" * (width > 1)

    def _tile(self, down: int, across: int) -> str:
        terms = [
            f"({place}) * {int(step)}" if step > 1 else place
            for place, step in zip(self._places(), (down, across), strict=True)
            if step
        ]
        return " + ".join(terms) or "0"

    def _dst(self, register: int) -> str:
        return f"{register * self._part[0] * self._part[1]} + t" if register else "t"

    def _number(self, value: FloatImmediate) -> FloatImmediate:
        return FloatImmediate.of(self.scalars[value.scalar]) if value.scalar else value

    def _bits(self, value: FloatImmediate) -> str:
        return vector.bits(self._number(value))
