"""Prints a compute engine's program."""

from meshloom.design.design import Design
from meshloom.design.engines import EngineProgram
from meshloom.design.program import Op, leaves
from meshloom.design.tensix import Acquire, Math, Multiply, Pack, Packer, TileLoad, Unpacker
from meshloom.emit.metalium.printer import Printer

_HEADERS = ("compute_kernel_hw_startup", "matmul", "pack", "reconfig_data_format")
_LOADS = {
    "copy": ("tile_move_copy", "copy_init({cb})", "copy_tile({cb}, {tile}, {dst})"),
    "transpose": ("transpose", "transpose_init({cb})", "transpose_tile({cb}, {tile}, {dst})"),
    "add": (
        "eltwise_binary",
        "add_init({cb}, {cb}, /*acc_to_dest=*/true)",
        "add_tiles({cb}, {cb}, {tile}, {tile}, {dst})",
    ),
}
"""For each way to load a tile: its header, the call that prepares it, and the call that does it."""


class ComputePrinter(Printer):
    def __init__(self, program: EngineProgram, design: Design) -> None:
        super().__init__(program, design)
        self.include_compute(*_HEADERS)
        ops = list(leaves(program.ops))
        self._product = next(op for op in ops if isinstance(op, Multiply))
        self._packers = [op for op in ops if isinstance(op, Packer)]
        self._modes = {op.buffer: op.mode for op in ops if isinstance(op, Unpacker)}

    def print(self) -> str:
        summary = "Multiplies a block a K chunk at a time, and each chunk a subblock at a time."
        return self.source(summary, self.lines(self.program.ops))

    def operation(self, op: Op) -> list[str]:
        match op:
            case Math():
                buffers = map(self.cb, (self._product.a, self._product.b, self._packers[0].buffer))
                return [f"compute_kernel_hw_startup<SrcOrder::Reverse>({', '.join(buffers)});", self._init(), ""]
            case Acquire():
                return ["tile_regs_acquire();"]
            case Unpacker():
                return self._unpacker(op)
            case TileLoad():
                return [f"{self._load(op)}({self.address(op.row)}, {self.address(op.column)});"]
            case Multiply():
                depth = self.constant("chunk_depth" if op.steps == self._product.steps else "last_depth", op.steps)
                return [f"{self._multiply(op)}({self.address(op.row)}, {self.address(op.column)}, {depth});"]
            case Packer():
                return self._packer(op)
        assert isinstance(op, Pack)
        return [f"{self._pack(op)}({self.address(op.row)}, {self.address(op.column)});"]

    def _shape(self, shape: tuple[int, int]) -> tuple[str, str]:
        height, width = self._product.shape
        return (
            self.constant("subblock_height", height) if shape[0] == height else str(shape[0]),
            self.constant("subblock_width", width) if shape[1] == width else str(shape[1]),
        )

    def _dimensions(self, op: Multiply) -> str:
        """The arguments that end both calls of a block product."""
        height, width = self._shape(op.shape)
        return f"/*transpose=*/{int(op.transpose_b)}, {width}, {height}, {self.cols(op.a)}"

    def _init(self) -> str:
        op = self._product
        return f"matmul_block_init({self.cb(op.a)}, {self.cb(op.b)}, {self._dimensions(op)});"

    def _unpacker(self, op: Unpacker) -> list[str]:
        if op.mode == "multiply":
            code = f"""
                // B goes to the first source register and A to the second.
                inline void NAME() {{
                    reconfig_data_format({self.cb(self._product.b)}, {self.cb(self._product.a)});
                    {self._init()}
                }}
                """
            return [f"{self.helper('resume_multiplying', code)}();"]
        header, prepare, _ = _LOADS[op.mode]
        self.includes[f"compute/{header}.h"] = None
        cb = self.cb(op.buffer)
        return [f"reconfig_data_format({cb}, {cb});", f"{prepare.format(cb=cb)};"]

    def _packer(self, op: Packer) -> list[str]:
        """Only the settings that the program ever changes."""
        lines = []
        if len({self.buffers[packer.buffer].precision for packer in self._packers}) > 1:
            lines.append(f"pack_reconfig_data_format({self.cb(op.buffer)});")
        if any(packer.accumulate for packer in self._packers):
            lines.append(f"pack_reconfig_l1_acc({int(op.accumulate)});")
        if any(packer.relu for packer in self._packers):
            lines.append(f"pack_relu_config(ReluConfig::{'zero' if op.relu else 'none'}());")
        return lines

    def _multiply(self, op: Multiply) -> str:
        return self.helper(
            "multiply",
            f"""
            // Adds `depth` steps of K to the subblock in DST.
            inline void NAME(uint32_t row, uint32_t col, uint32_t depth) {{
                for (uint32_t k = 0; k < depth; ++k) {{
                    const uint32_t a_tile = row * {self.cols(op.a)} + k, b_tile = k * {self.cols(op.b)} + col;
                    matmul_block({self.cb(op.a)}, {self.cb(op.b)}, a_tile, b_tile, 0, {self._dimensions(op)});
                }}
            }}
            """,
        )

    def _load(self, op: TileLoad) -> str:
        mode, (height, width) = self._modes[op.buffer], self._shape(op.shape)
        row = "row" if op.repeat else "(row + r)"
        tile = f"{row} * {self.cols(op.buffer)} + col + c"
        call = _LOADS[mode][2].format(cb=self.cb(op.buffer), tile=tile, dst=f"r * {width} + c")
        return self.helper(
            f"{mode}_{op.buffer}",
            f"""
            inline void NAME(uint32_t row, uint32_t col) {{
                for (uint32_t r = 0; r < {height}; ++r) {{
                    for (uint32_t c = 0; c < {width}; ++c) {{
                        {call};
                    }}
                }}
            }}
            """,
        )

    def _pack(self, op: Pack) -> str:
        height, width = self._shape(op.shape)
        tile = f"(row + r) * {self.cols(op.buffer)} + col + c"
        return self.helper(
            f"pack_{op.buffer}",
            f"""
            // Hands DST to the packer. The place counts from the buffer's write pointer.
            inline void NAME(uint32_t row, uint32_t col) {{
                tile_regs_commit();
                tile_regs_wait();
                for (uint32_t r = 0; r < {height}; ++r) {{
                    for (uint32_t c = 0; c < {width}; ++c) {{
                        pack_tile</*out_of_order_output=*/true>(r * {width} + c, {self.cb(op.buffer)}, {tile});
                    }}
                }}
                tile_regs_release();
            }}
            """,
        )
