"""The Metalium calls behind each operation of the vector unit."""

from meshloom.design.tensix_groups import EXTREMES, FloatImmediate

_UNARY = {
    "fneg": ("eltwise_unary/negative", "negative"),
    "fabs": ("compute_kernel_api", "abs"),
    "exp": ("eltwise_unary/exp", "exp"),
    "log1p": ("eltwise_unary/log1p", "log1p"),
    "erfc": ("eltwise_unary/erf_erfc", "erfc"),
    **{name: ("compute_kernel_api", name) for name in ("expm1", "log", "tanh")},
    **{name: ("eltwise_unary/trigonometry", name) for name in ("sin", "cos")},
}
_ROUNDINGS = {"ffloor": "floor_tile({})", "ftoi": "trunc_tile({})", "frint": "round_tile({}, 0)"}
_KEPT_BITS = {"round_bf16": 8, "round_tf32": 11}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_MIRRORED = {"flt": "unary_gt", "fle": "unary_ge", "fsub": "rsub_unary"}

OWN_INIT = "fill_tile_init();"
"""It leaves the vector unit in its plain state, which is all that the functions below need."""

OWN = {
    "mask_tile": """
        // Sets the elements of a tile in DST at which corner + Down * row + Across * column is negative. A vector of
        // the vector unit is the even or the odd columns of four rows of a face, and vConstTileId is twice the number
        // of its lane.
        template <int32_t Down, int32_t Across>
        void NAME([[maybe_unused]] uint32_t tile, [[maybe_unused]] int32_t corner, [[maybe_unused]] uint32_t bits) {
        #ifdef TRISC_MATH
            int32_t face = 0;
            const auto mask_face = [&] {
                const sfpi::vUInt lane = sfpi::as<sfpi::vUInt>(sfpi::vInt(sfpi::vConstTileId));
                const sfpi::vInt row = sfpi::as<sfpi::vInt>(lane >> 4), column = sfpi::as<sfpi::vInt>(lane & 15);
                sfpi::vInt fall = 0;
                if constexpr (Down) fall = Down < 0 ? fall + row : fall - row;
                if constexpr (Across) fall = Across < 0 ? fall + column : fall - column;
                for (int32_t vector = 0; vector < 8; ++vector) {
                    const int32_t top = face / 2 * 16 + vector / 2 * 4, left = face % 2 * 16 + vector % 2;
                    const int32_t first = corner + Down * top + Across * left;
                    v_if(fall >= sfpi::vInt(first + 1)) { sfpi::dst_reg[0] = __builtin_bit_cast(float, bits); }
                    v_endif;
                    sfpi::dst_reg++;
                }
                ++face;
            };
            if (corner < 31 * ((Down < 0) + (Across < 0))) {
                _llk_math_eltwise_unary_sfpu_params_(mask_face, tile);
            }
        #endif
        }
    """,
    "bitwise_tile": """
        // A bitwise operation on two tiles of whole floats in DST. Adding 1.5 * 2^23 to one leaves it in the low bits.
        template <char Op>
        void NAME([[maybe_unused]] uint32_t first, [[maybe_unused]] uint32_t second, [[maybe_unused]] uint32_t result) {
        #ifdef TRISC_MATH
            const auto on_face = [=] {
                const sfpi::vFloat shift = 12582912.0f;
                const sfpi::vInt zero = sfpi::as<sfpi::vInt>(shift);
                for (uint32_t vector = 0; vector < 8; ++vector) {
                    const sfpi::vFloat x = sfpi::dst_reg[first * 32], y = sfpi::dst_reg[second * 32];
                    const sfpi::vInt a = sfpi::as<sfpi::vInt>(x + shift) - zero;
                    const sfpi::vInt b = sfpi::as<sfpi::vInt>(y + shift) - zero;
                    const sfpi::vInt bits = Op == '&' ? a & b : Op == '|' ? a | b : a ^ b;
                    sfpi::dst_reg[result * 32] = sfpi::as<sfpi::vFloat>(bits + zero) - shift;
                    sfpi::dst_reg++;
                }
            };
            _llk_math_eltwise_unary_sfpu_params_(on_face, 0);
        #endif
        }
    """,
    "extreme_tile": """
        // The largest, or the least, of several tiles in DST. The running value stays in the vector unit.
        template <bool Largest, typename... Tiles>
        void NAME([[maybe_unused]] uint32_t result, [[maybe_unused]] uint32_t first, [[maybe_unused]] Tiles... rest) {
        #ifdef TRISC_MATH
            const auto on_face = [=] {
                for (uint32_t vector = 0; vector < 8; ++vector) {
                    sfpi::vFloat kept = sfpi::dst_reg[first * 32];
                    const auto take = [&](sfpi::vFloat x) { kept = Largest ? sfpi::max(kept, x) : sfpi::min(kept, x); };
                    (take(sfpi::dst_reg[rest * 32]), ...);
                    sfpi::dst_reg[result * 32] = kept;
                    sfpi::dst_reg++;
                }
            };
            _llk_math_eltwise_unary_sfpu_params_(on_face, 0);
        #endif
        }
    """,
    "root_tile": """
        // As sqrt_tile, but it tests the sign bit for a negative number. Tenstorrent's simulator for Blackhole lacks
        // the instruction that a comparison of floats with zero becomes.
        inline void NAME([[maybe_unused]] uint32_t tile) {
        #ifdef TRISC_MATH
            const auto on_face = [] {
                for (uint32_t vector = 0; vector < 8; ++vector) {
                    const sfpi::vFloat x = sfpi::dst_reg[0];
                    sfpi::vFloat root = ckernel::sfpu::_calculate_sqrt_body_<false, false, /*FAST_APPROX=*/true>(x);
                    const sfpi::vUInt bits = sfpi::as<sfpi::vUInt>(x);
                    v_if(bits << 1 == 0) { root = x; }
                    v_elseif(bits >> 31 != 0) { root = __builtin_nanf(""); }
                    v_endif;
                    sfpi::dst_reg[0] = root;
                    sfpi::dst_reg++;
                }
            };
            _llk_math_eltwise_unary_sfpu_params_(on_face, tile);
        #endif
        }
    """,
    "unknown": """
        // Hides a constant from the compiler, which would compare with one of the vector unit's constant registers in a
        // way that Tenstorrent's simulator for Blackhole lacks.
        inline uint32_t NAME(uint32_t bits) {
            asm("" : "+r"(bits));
            return bits;
        }
    """,
    "keep_bits": """
        // Rounds each element of a tile in DST to so many significant bits, and a tie to the even one.
        template <uint32_t Bits>
        void NAME([[maybe_unused]] uint32_t tile) {
        #ifdef TRISC_MATH
            const auto round_face = [] {
                constexpr uint32_t unit = 1u << (24 - Bits);
                for (uint32_t vector = 0; vector < 8; ++vector) {
                    const sfpi::vUInt bits = sfpi::as<sfpi::vUInt>(sfpi::vFloat(sfpi::dst_reg[0]));
                    const sfpi::vUInt raised = bits + (bits >> (24 - Bits) & 1) + (unit / 2 - 1);
                    sfpi::dst_reg[0] = sfpi::as<sfpi::vFloat>(raised & ~(unit - 1));
                    sfpi::dst_reg++;
                }
            };
            _llk_math_eltwise_unary_sfpu_params_(round_face, tile);
        #endif
        }
    """,
}
"""Functions for what Metalium has no call for."""


def bits(value: FloatImmediate) -> str:
    return f"{value.bits:#010x} /* {value.value:g} */"


def calls(op: str, operands: list[str | FloatImmediate], result: str) -> tuple[str, str, str]:
    """The header, the call that prepares the unit, and the call for each tile."""
    if op in _UNARY:
        header, name = _UNARY[op]
        return header, f"{name}_tile_init();", f"{name}_tile({result});"
    if op == "sqrt":
        return "eltwise_unary/sqrt", "sqrt_tile_init();", f"root_tile({result});"
    if op == "erf":
        return "eltwise_unary/erf_erfc", "erf_tile_init<false>();", f"erf_tile<false>({result});"
    if op in _ROUNDINGS:
        return "eltwise_unary/rounding", "rounding_op_tile_init();", f"{_ROUNDINGS[op].format(result)};"
    if op in _KEPT_BITS:
        return "eltwise_unary/fill", OWN_INIT, f"keep_bits<{_KEPT_BITS[op]}>({result});"
    for place, operand in enumerate(operands):
        if isinstance(operand, FloatImmediate):
            return _with_immediate(op, operand, not place, result)
    arguments = ", ".join(map(str, (*operands, result)))
    if op in _BITWISE:
        return "eltwise_unary/fill", OWN_INIT, f"bitwise_tile<'{_BITWISE[op]}'>({arguments});"
    if op == "fselect":
        return "eltwise_unary/where", "where_tile_init();", f"where_tile<DataFormat::Float32>({arguments});"
    if op in EXTREMES:
        tiles = ", ".join(map(str, (result, *operands)))
        return "eltwise_unary/fill", OWN_INIT, f"extreme_tile</*Largest=*/{str(op == 'fmax').lower()}>({tiles});"
    name = f"{op[1:].replace('pow', 'power')}_binary"
    return "eltwise_binary_sfpu", f"{name}_tile_init();", f"{name}_tile({arguments});"


def _with_immediate(op: str, value: FloatImmediate, first: bool, result: str) -> tuple[str, str, str]:
    if op == "fdiv":
        op, value = "fmul", FloatImmediate.of(1 / value.value)
    header, prepare = "eltwise_unary/binop_with_scalar", "binop_with_scalar_tile_init();"
    name = _MIRRORED[op] if first else f"{op[1:]}_unary" if op in ("fadd", "fsub", "fmul") else f"unary_{op[1:]}"
    if name.startswith("unary"):
        header, prepare = "eltwise_unary/comp", f"{name}_tile_init();"
    compared = op in ("flt", "fle") and value.value in (-1, 0, 1)
    return header, prepare, f"{name}_tile({result}, {f'unknown({bits(value)})' if compared else bits(value)});"
