"""Prints a movement engine's program."""

from collections.abc import Mapping

from meshloom.design.design import Design, Phase
from meshloom.design.engines import EngineProgram
from meshloom.design.program import Op, Signal, Wait, counted, leaves
from meshloom.design.tensix import Multicast, NocBarrier, SpreadRow, TilePreload, TileRead, TileWrite, ZeroPadding
from meshloom.design.tensix_groups import Gather, Scatter, cache_of
from meshloom.design.tensix_storage import held_as
from meshloom.emit.metalium.printer import Printer, check_names, indented
from meshloom.emit.metalium.windows import transfer
from meshloom.target.tensix import TILE, tile_bytes

_BARRIERS = {
    "read": ["noc_async_read_barrier();"],
    "flush": ["noc_async_writes_flushed();"],
    "all": ["noc_async_write_barrier();", "noc_async_atomic_barrier();"],
}

_SEMAPHORE = """
    inline volatile tt_l1_ptr uint32_t* NAME(uint32_t id) {
        return reinterpret_cast<volatile tt_l1_ptr uint32_t*>(get_semaphore(id));
    }
"""

_CLEAR_TILE = """
    // Zeroes all of a tile but its first `rows` x `cols` elements. A tile is four 16x16 faces of
    // Bits-wide elements, after Header bytes of shared exponents.
    template <uint32_t Bits, uint32_t Header>
    void NAME(uint32_t tile, uint32_t rows, uint32_t cols) {
        constexpr uint32_t row_words = 16 * Bits / 32;
        auto* words = reinterpret_cast<volatile tt_l1_ptr uint32_t*>(tile + Header);
        for (uint32_t face = 0; face < 4; ++face) {
            const uint32_t top = face / 2 * 16, left = face % 2 * 16;
            for (uint32_t row = top; row < top + 16; ++row, words += row_words) {
                const uint32_t kept_bits = row < rows && cols > left ? (cols - left) * Bits : 0;
                uint32_t word = kept_bits / 32;
                if (word < row_words && kept_bits % 32 != 0) {
                    words[word] = words[word] & ((1u << kept_bits % 32) - 1);
                    ++word;
                }
                for (; word < row_words; ++word) {
                    words[word] = 0;
                }
            }
        }
    }
"""

_SPREAD_ROWS = """
    // Copies the first row of each tile to its other 31. A tile is four 16x16 faces of Bits-wide
    // elements, after Header bytes that hold an exponent for each row of each face.
    template <uint32_t Bits, uint32_t Header>
    void NAME(uint32_t tile, uint32_t tiles) {
        constexpr uint32_t row_words = 16 * Bits / 32;
        for (; tiles > 0; --tiles, tile += Header + 64 * row_words * 4) {
            auto* exponents = reinterpret_cast<volatile tt_l1_ptr uint8_t*>(tile);
            auto* words = reinterpret_cast<volatile tt_l1_ptr uint32_t*>(tile + Header);
            for (uint32_t top = 0; top < 32; top += 16) {  // the first row of each upper face
                for (uint32_t word = 0; word < row_words; ++word) {
                    const uint32_t value = words[top * row_words + word];
                    for (uint32_t row = top; row < top + 16; ++row) {
                        words[row * row_words + word] = value;
                        words[(row + 32) * row_words + word] = value;
                    }
                }
                if constexpr (Header > 0) {
                    const uint8_t exponent = exponents[top];
                    for (uint32_t row = top; row < top + 16; ++row) {
                        exponents[row] = exponent;
                        exponents[row + 32] = exponent;
                    }
                }
            }
        }
    }
"""

_SPLIT_TERMS = """
    // The unpacker keeps 11 bits of an fp32 value. So each value in the first row of `cols` tiles is cut into
    // terms that it keeps whole, one for each row of tiles. They are halved, since add_tiles adds two.
    void NAME(uint32_t slot, uint32_t terms, uint32_t cols) {
        auto* words = reinterpret_cast<volatile tt_l1_ptr uint32_t*>(slot);
        for (uint32_t col = 0; col < cols * 32; ++col) {
            const uint32_t word = col / 32 * 1024 + col % 32 / 16 * 256 + col % 16;
            float rest = __builtin_bit_cast(float, uint32_t{words[word]}) * 0.5f;
            for (uint32_t term = 0; term < terms; ++term) {
                const uint32_t kept = __builtin_bit_cast(uint32_t, rest) & 0xFFFFE000;
                words[term * cols * 1024 + word] = kept;
                rest -= __builtin_bit_cast(float, kept);
            }
        }
    }
"""


_READ_SLOT = """
    // Starts to read `rows` x `cols` pages, whose rows are Pitch apart, into a slot that is Width tiles wide.
    template <uint32_t Pitch, uint32_t Width, uint32_t Bytes, typename Tensor>
    void NAME(const Tensor& tensor, uint32_t slot, uint32_t first, uint32_t rows, uint32_t cols) {
        for (uint32_t i = 0; i < rows; ++i) {
            for (uint32_t j = 0; j < cols; ++j) {
                noc_async_read_page(first + i * Pitch + j, tensor, slot + (i * Width + j) * Bytes);
            }
        }
    }
"""


def of_next_call(name: str) -> str:
    """What a program calls a tensor or a slot of the one after it."""
    return f"next {name}"


def slot_of(buffer: str) -> str:
    """The host's name for the place of a preloaded buffer."""
    return f"slot {buffer}"


def semaphores(phase: Phase) -> list[str]:
    """The names of the semaphores, each at its index. Cores that share a buffer's multicast share its two."""
    senders = [phase.stages[channel.writer] for channel in phase.channels if not channel.buffers]
    buffers = dict.fromkeys(
        op.buffer for sender in senders for op in leaves(sender.program) if isinstance(op, Multicast)
    )
    return [f"{buffer}_{use}" for buffer in buffers for use in ("ready", "valid")]


class MovementPrinter(Printer):
    def __init__(self, program: EngineProgram, design: Design, scalars: Mapping[str, float]) -> None:
        super().__init__(program, design, scalars)
        self.includes["dataflow/dataflow_api.h"] = None
        ops = list(leaves(program.ops))
        self._numbers = {name: number for number, name in enumerate(self.tensors)}
        nested = counted(program.ops, {})
        self._preloaded = {op.buffer: [*counts] for op, counts in nested if isinstance(op, Gather) and op.preloaded}
        """The counters round each such gather."""
        transfers = (op for op in ops if isinstance(op, Gather | Scatter))
        self._windowed = [op for op in transfers if not op.in_place and self._preloaded.get(op.buffer) != []]
        self._page_bytes = {op.tensor: self._bytes(op.buffer) for op in ops if isinstance(op, TileRead | TileWrite)}
        self.accessors = {tensor: tensor.lower() for tensor in self._page_bytes}
        """The name in C++ of each tensor that it moves."""
        for op in self._windowed:
            for tensor in filter(None, (op.window.tensor, op.lookup.window.tensor if op.lookup else "")):
                self.accessors[tensor] = f"tensor{self._numbers[tensor]}"
                self._page_bytes[tensor] = str(tile_bytes(held_as(self.tensors[tensor])))
        for each in (op for op in ops if isinstance(op, TilePreload)):
            self.accessors.setdefault(of_next_call(each.tensor), f"next_tensor{len(self.accessors)}")
            self._page_bytes[of_next_call(each.tensor)] = str(tile_bytes(each.precision))
        self.sent = list(dict.fromkeys(op.buffer for op in ops if isinstance(op, Multicast)))
        self.received = [port.buffer for port in program.ports if port.remote and port.buffer not in self.sent]
        self.writes = any(isinstance(op, TileWrite | Scatter) for op in ops)
        self._semaphores = semaphores(design.phases[0])

    def print(self, arguments: tuple[str, ...], processor: int) -> str:
        main = self.arguments(arguments)
        offset = "0"
        for tensor, name in self.accessors.items():
            main += [
                f"constexpr auto {name}_args = TensorAccessorArgs<{offset}>();",
                f"const auto {name} = TensorAccessor({name}_args, {name}_address, {self._page_bytes[tensor]});",
            ]
            offset = f"{name}_args.next_compile_time_args_offset()"
        if any(op.cached for op in self._windowed):
            main.append(f"const Cache cache(get_write_ptr({self.cb(cache_of(processor))}), {len(self.tensors)});")
        if self.sent:
            main += [
                "// The rectangle starts at the corner that this engine's NOC reaches first.",
                "const auto receivers = [=](uint32_t address) {",
                "    return get_noc_multicast_addr(start_x, start_y, end_x, end_y, address);",
                "};",
                *(f"noc_semaphore_set({self._pointer(buffer, 'valid')}, 1);" for buffer in self.sent),
            ]
        return self.source(self._summary(), [*main, "", *self.lines(self.program.ops)])

    def operation(self, op: Op) -> list[str]:
        match op:
            case TileRead() | TileWrite():
                return [self._transfer(op)]
            case Gather(in_place=True) | Scatter(in_place=True):
                return [f"// The slot of {op.buffer} is the block itself, in this core's shard."]
            case Gather(preloaded=True) if not self._preloaded[op.buffer]:
                return [f"// The program before has filled the slot of {op.buffer}."]
            case Gather() | Scatter():
                return self._unless_preloaded(op.buffer, [transfer(op, self, self.accessors, self._numbers)])
            case TilePreload():
                return self._preload(op)
            case ZeroPadding():
                return [self._zero(op)]
            case SpreadRow():
                return self._spread(op)
            case Multicast():
                size = f"{self.tiles(op.buffer)} * {self._bytes(op.buffer)}"
                slot = f"{op.buffer}_slot"
                sending = [
                    f"const uint32_t {slot} = get_write_ptr({self.cb(op.buffer)});",
                    f"noc_async_write_multicast({slot}, receivers({slot}), {size}, num_dests, /*linked=*/true);",
                ]
                return self._unless_preloaded(op.buffer, sending)
            case NocBarrier():
                return _BARRIERS[op.kind]
        assert isinstance(op, Wait | Signal)
        return self._handshake(op)

    def _unless_preloaded(self, buffer: str, lines: list[str]) -> list[str]:
        if (counters := self._preloaded.get(buffer)) is None:
            return lines
        return [f"if ({' + '.join(counters)} > 0) {{  // the first block is preloaded", *indented(lines), "}"]

    def _preload(self, op: TilePreload) -> list[str]:
        check_names([op.buffer], ())
        own, size = f"next_{op.buffer}", tile_bytes(op.precision)
        reading = f"{self.helper('read_slot', _READ_SLOT)}<{op.pitch}, {op.slot[1]}, {size}>"
        tensor = self.accessors[of_next_call(op.tensor)]
        start = f"{own}_slot" + f" + {op.top * op.slot[1]} * {size}" * bool(op.top)
        lines = [f"{reading}({tensor}, {start}, {own}_first, {own}_rows, {own}_cols);", *_BARRIERS["read"]]
        if not op.fanout:
            return lines
        corners = ", ".join(f"{own}_{corner}_{axis}" for corner in ("start", "end") for axis in "xy")
        span = f"(({own}_rows - 1) * {op.slot[1]} + {own}_cols) * {size}"
        return [
            *lines,
            f"const uint64_t {own}_receivers = get_noc_multicast_addr({corners}, {start});",
            f"noc_async_write_multicast({start}, {own}_receivers, {span}, {own}_num_dests);",
        ]

    def _handshake(self, op: Wait | Signal) -> list[str]:
        buffer = self.program.ports[op.channel].buffer
        ready, valid = self._pointer(buffer, "ready"), self._pointer(buffer, "valid")
        if isinstance(op, Wait) and op.side == "token":
            return [f"noc_semaphore_wait({valid}, 1);"]
        if isinstance(op, Wait):
            return [f"noc_semaphore_wait({ready}, num_dests);", f"noc_semaphore_set({ready}, 0);"]
        if op.side == "token":
            flag = f"get_semaphore({self._semaphore(buffer, 'valid')})"
            return [f"noc_semaphore_set_multicast({flag}, receivers({flag}), num_dests);"]
        counter = f"get_noc_addr(sender_x, sender_y, get_semaphore({self._semaphore(buffer, 'ready')}))"
        return [f"noc_semaphore_set({valid}, 0);", f"noc_semaphore_inc({counter}, 1);"]

    def _transfer(self, op: TileRead | TileWrite) -> str:
        name, buffer, reading = op.tensor.lower(), op.buffer, isinstance(op, TileRead)
        height = self.constant(f"{name}_height", op.limit[1])
        width = self.constant(f"{name}_width", op.limit[2])
        transposed = isinstance(op, TileRead) and op.transposed
        page = f"(col + j) * {height} + row + i" if transposed else f"(row + i) * {width} + col + j"
        origin = [self.address(address) for address in op.origin]
        parameters, guard = "uint32_t row, uint32_t col", ""
        if origin[0] == "0":
            del origin[0]
        else:
            parameters, page = f"uint32_t batch, {parameters}", f"batch * {height} * {width} + {page}"
            guard = f"batch < {self.constant(f'{name}_batches', op.limit[0])} && "
        verb, pointer = ("read", "get_write_ptr") if reading else ("write", "get_read_ptr")
        stored = ", which is stored transposed" if transposed else ""
        helper = self.helper(
            f"{verb}_{name}",
            f"""
            // Starts to {verb} a block of {name}{stored}. Tiles past its edges are left out.
            template <typename Tensor>
            void NAME(const Tensor& {name}, {parameters}) {{
                const uint32_t slot = {pointer}({self.cb(buffer)});
                for (uint32_t i = 0; {guard}i < {self.rows(buffer)} && row + i < {height}; ++i) {{
                    for (uint32_t j = 0; j < {self.cols(buffer)} && col + j < {width}; ++j) {{
                        const uint32_t page = {page};
                        const uint32_t address = slot + (i * {self.cols(buffer)} + j) * {self._bytes(buffer)};
                        noc_async_{verb}_page(page, {name}, address);
                    }}
                }}
            }}
            """,
        )
        return f"{helper}({', '.join([name, *origin])});"

    def _zero(self, op: ZeroPadding) -> str:
        buffer = op.buffer
        last, kept = self.constant("last_k_tile", op.length // TILE), self.constant("last_k_kept", op.length % TILE)
        count, tile = (
            (self.rows(buffer), f"i * {self.cols(buffer)} + {last}")
            if op.axis
            else (self.cols(buffer), f"{last} * {self.cols(buffer)} + i")
        )
        shape = f"32, {kept}" if op.axis != op.transposed else f"{kept}, 32"
        clear = self.helper("clear_tile", _CLEAR_TILE)
        helper = self.helper(
            f"zero_{buffer}_padding",
            f"""
            // K ends inside a tile, and whatever the tensor holds past that end would join the sums.
            void NAME() {{
                const uint32_t slot = get_write_ptr({self.cb(buffer)});
                for (uint32_t i = 0; i < {count}; ++i) {{
                    {clear}<{self._format(buffer)}>(slot + ({tile}) * {self._bytes(buffer)}, {shape});
                }}
            }}
            """,
        )
        return f"{helper}();"

    def _spread(self, op: SpreadRow) -> list[str]:
        buffer, lines = op.buffer, []
        slot = f"get_write_ptr({self.cb(buffer)})"
        if op.split:
            split = self.helper("split_terms", _SPLIT_TERMS)
            lines.append(f"{split}({slot}, {self.rows(buffer)}, {self.cols(buffer)});")
        spread = self.helper("spread_rows", _SPREAD_ROWS)
        return [*lines, f"{spread}<{self._format(buffer)}>({slot}, {self.tiles(buffer)});"]

    def _format(self, buffer: str) -> str:
        """The bits of an element, and the bytes of exponents before a tile's first."""
        precision = self.buffers[buffer].precision
        return f"{precision.bits}, {tile_bytes(precision) - TILE * TILE * precision.bits // 8}"

    def _bytes(self, buffer: str) -> str:
        return self.constant(f"{buffer}_tile_bytes", tile_bytes(self.buffers[buffer].precision))

    def _semaphore(self, buffer: str, use: str) -> str:
        name = f"{buffer}_{use}"
        return self.constant(name, self._semaphores.index(name))

    def _pointer(self, buffer: str, use: str) -> str:
        return f"{self.helper('semaphore', _SEMAPHORE)}({self._semaphore(buffer, use)})"

    def _summary(self) -> str:
        duties = [f"receives {buffer}" for buffer in self.received]
        for op in leaves(self.program.ops):
            if isinstance(op, TileRead):
                duties.append(f"reads {op.tensor.lower()}{' and multicasts it' * (op.buffer in self.sent)}")
            elif isinstance(op, TileWrite):
                duties.append(f"writes {op.tensor.lower()}")
            elif isinstance(op, TilePreload):
                duties.append(f"preloads the next program's {op.buffer}")
            elif isinstance(op, Gather) and self._preloaded.get(op.buffer) == []:
                duties.append(f"finds {op.buffer} preloaded")
            elif isinstance(op, Gather | Scatter) and op.in_place:
                duties.append(f"steps through {op.buffer} in place")
            elif isinstance(op, Gather | Scatter):
                verb = (
                    "scatters"
                    if isinstance(op, Scatter)
                    else "gathers and multicasts"
                    if op.buffer in self.sent
                    else "gathers"
                )
                duties.append(f"{verb} {op.buffer}")
        return f"This engine {'; '.join(duties) or 'has nothing to move'}."
