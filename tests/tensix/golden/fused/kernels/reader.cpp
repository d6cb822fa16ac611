// This engine reads a.
// Written by meshloom. Sizes count 32x32 tiles.

#include <cstdint>
#include "api/dataflow/dataflow_api.h"

constexpr uint32_t cb_a = get_named_compile_time_arg_val("cb_a");
constexpr uint32_t a_batches = get_named_compile_time_arg_val("a_batches");
constexpr uint32_t a_cols = get_named_compile_time_arg_val("a_cols");
constexpr uint32_t a_height = get_named_compile_time_arg_val("a_height");
constexpr uint32_t a_rows = get_named_compile_time_arg_val("a_rows");
constexpr uint32_t a_tile_bytes = get_named_compile_time_arg_val("a_tile_bytes");
constexpr uint32_t a_tiles = get_named_compile_time_arg_val("a_tiles");
constexpr uint32_t a_width = get_named_compile_time_arg_val("a_width");
constexpr uint32_t batches = get_named_compile_time_arg_val("batches");
constexpr uint32_t block_cols = get_named_compile_time_arg_val("block_cols");
constexpr uint32_t block_height = get_named_compile_time_arg_val("block_height");
constexpr uint32_t block_rows = get_named_compile_time_arg_val("block_rows");
constexpr uint32_t chunks = get_named_compile_time_arg_val("chunks");
constexpr uint32_t last_k_kept = get_named_compile_time_arg_val("last_k_kept");
constexpr uint32_t last_k_tile = get_named_compile_time_arg_val("last_k_tile");

// Starts to read a block of a, which is stored transposed. Tiles past its edges are left out.
template <typename Tensor>
void read_a(const Tensor& a, uint32_t batch, uint32_t row, uint32_t col) {
    const uint32_t slot = get_write_ptr(cb_a);
    for (uint32_t i = 0; batch < a_batches && i < a_rows && row + i < a_height; ++i) {
        for (uint32_t j = 0; j < a_cols && col + j < a_width; ++j) {
            const uint32_t page = batch * a_height * a_width + (col + j) * a_height + row + i;
            const uint32_t address = slot + (i * a_cols + j) * a_tile_bytes;
            noc_async_read_page(page, a, address);
        }
    }
}

// Zeroes all of a tile but its first `rows` x `cols` elements. A tile is four 16x16 faces of
// Bits-wide elements, after Header bytes of shared exponents.
template <uint32_t Bits, uint32_t Header>
void clear_tile(uint32_t tile, uint32_t rows, uint32_t cols) {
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

// K ends inside a tile, and whatever the tensor holds past that end would join the sums.
void zero_a_padding() {
    const uint32_t slot = get_write_ptr(cb_a);
    for (uint32_t i = 0; i < a_rows; ++i) {
        clear_tile<8, 0>(slot + (i * a_cols + last_k_tile) * a_tile_bytes, last_k_kept, 32);
    }
}

void kernel_main() {
    const uint32_t a_address = get_arg_val<uint32_t>(0);
    const uint32_t first_batch = get_arg_val<uint32_t>(1);
    const uint32_t first_row = get_arg_val<uint32_t>(2);
    constexpr auto a_args = TensorAccessorArgs<0>();
    const auto a = TensorAccessor(a_args, a_address, a_tile_bytes);

    for (uint32_t batch = 0; batch < batches; ++batch) {
        for (uint32_t block_row = 0; block_row < block_rows; ++block_row) {
            for (uint32_t block_col = 0; block_col < block_cols; ++block_col) {
                for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
                    cb_reserve_back(cb_a, a_tiles);
                    read_a(a, first_batch + batch, first_row + block_row * block_height, chunk);
                    noc_async_read_barrier();
                    if (chunk == chunks - 1) {
                        zero_a_padding();
                    }
                    cb_push_back(cb_a, a_tiles);
                }
            }
        }
    }
}
