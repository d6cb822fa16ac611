// This engine reads bias; reads b; writes c.
// Written by meshloom. Sizes count 32x32 tiles.

#include <cstdint>
#include "api/dataflow/dataflow_api.h"

constexpr uint32_t cb_b = get_named_compile_time_arg_val("cb_b");
constexpr uint32_t cb_bias_row = get_named_compile_time_arg_val("cb_bias_row");
constexpr uint32_t cb_out = get_named_compile_time_arg_val("cb_out");
constexpr uint32_t b_batches = get_named_compile_time_arg_val("b_batches");
constexpr uint32_t b_cols = get_named_compile_time_arg_val("b_cols");
constexpr uint32_t b_height = get_named_compile_time_arg_val("b_height");
constexpr uint32_t b_rows = get_named_compile_time_arg_val("b_rows");
constexpr uint32_t b_tile_bytes = get_named_compile_time_arg_val("b_tile_bytes");
constexpr uint32_t b_tiles = get_named_compile_time_arg_val("b_tiles");
constexpr uint32_t b_width = get_named_compile_time_arg_val("b_width");
constexpr uint32_t batches = get_named_compile_time_arg_val("batches");
constexpr uint32_t bias_height = get_named_compile_time_arg_val("bias_height");
constexpr uint32_t bias_row_cols = get_named_compile_time_arg_val("bias_row_cols");
constexpr uint32_t bias_row_rows = get_named_compile_time_arg_val("bias_row_rows");
constexpr uint32_t bias_row_tile_bytes = get_named_compile_time_arg_val("bias_row_tile_bytes");
constexpr uint32_t bias_row_tiles = get_named_compile_time_arg_val("bias_row_tiles");
constexpr uint32_t bias_width = get_named_compile_time_arg_val("bias_width");
constexpr uint32_t block_cols = get_named_compile_time_arg_val("block_cols");
constexpr uint32_t block_height = get_named_compile_time_arg_val("block_height");
constexpr uint32_t block_rows = get_named_compile_time_arg_val("block_rows");
constexpr uint32_t block_width = get_named_compile_time_arg_val("block_width");
constexpr uint32_t c_batches = get_named_compile_time_arg_val("c_batches");
constexpr uint32_t c_height = get_named_compile_time_arg_val("c_height");
constexpr uint32_t c_width = get_named_compile_time_arg_val("c_width");
constexpr uint32_t chunks = get_named_compile_time_arg_val("chunks");
constexpr uint32_t last_k_kept = get_named_compile_time_arg_val("last_k_kept");
constexpr uint32_t last_k_tile = get_named_compile_time_arg_val("last_k_tile");
constexpr uint32_t out_cols = get_named_compile_time_arg_val("out_cols");
constexpr uint32_t out_rows = get_named_compile_time_arg_val("out_rows");
constexpr uint32_t out_tile_bytes = get_named_compile_time_arg_val("out_tile_bytes");
constexpr uint32_t out_tiles = get_named_compile_time_arg_val("out_tiles");
constexpr uint32_t strips = get_named_compile_time_arg_val("strips");

// Starts to read a block of bias. Tiles past its edges are left out.
template <typename Tensor>
void read_bias(const Tensor& bias, uint32_t row, uint32_t col) {
    const uint32_t slot = get_write_ptr(cb_bias_row);
    for (uint32_t i = 0; i < bias_row_rows && row + i < bias_height; ++i) {
        for (uint32_t j = 0; j < bias_row_cols && col + j < bias_width; ++j) {
            const uint32_t page = (row + i) * bias_width + col + j;
            const uint32_t address = slot + (i * bias_row_cols + j) * bias_row_tile_bytes;
            noc_async_read_page(page, bias, address);
        }
    }
}

// Copies the first row of each tile to its other 31. A tile is four 16x16 faces of Bits-wide
// elements, after Header bytes that hold an exponent for each row of each face.
template <uint32_t Bits, uint32_t Header>
void spread_rows(uint32_t tile, uint32_t tiles) {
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

// Starts to read a block of b, which is stored transposed. Tiles past its edges are left out.
template <typename Tensor>
void read_b(const Tensor& b, uint32_t batch, uint32_t row, uint32_t col) {
    const uint32_t slot = get_write_ptr(cb_b);
    for (uint32_t i = 0; batch < b_batches && i < b_rows && row + i < b_height; ++i) {
        for (uint32_t j = 0; j < b_cols && col + j < b_width; ++j) {
            const uint32_t page = batch * b_height * b_width + (col + j) * b_height + row + i;
            const uint32_t address = slot + (i * b_cols + j) * b_tile_bytes;
            noc_async_read_page(page, b, address);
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
void zero_b_padding() {
    const uint32_t slot = get_write_ptr(cb_b);
    for (uint32_t i = 0; i < b_cols; ++i) {
        clear_tile<8, 0>(slot + (last_k_tile * b_cols + i) * b_tile_bytes, 32, last_k_kept);
    }
}

// Starts to write a block of c. Tiles past its edges are left out.
template <typename Tensor>
void write_c(const Tensor& c, uint32_t batch, uint32_t row, uint32_t col) {
    const uint32_t slot = get_read_ptr(cb_out);
    for (uint32_t i = 0; batch < c_batches && i < out_rows && row + i < c_height; ++i) {
        for (uint32_t j = 0; j < out_cols && col + j < c_width; ++j) {
            const uint32_t page = batch * c_height * c_width + (row + i) * c_width + col + j;
            const uint32_t address = slot + (i * out_cols + j) * out_tile_bytes;
            noc_async_write_page(page, c, address);
        }
    }
}

void kernel_main() {
    const uint32_t bias_address = get_arg_val<uint32_t>(0);
    const uint32_t b_address = get_arg_val<uint32_t>(1);
    const uint32_t c_address = get_arg_val<uint32_t>(2);
    const uint32_t first_batch = get_arg_val<uint32_t>(3);
    const uint32_t first_row = get_arg_val<uint32_t>(4);
    const uint32_t first_col = get_arg_val<uint32_t>(5);
    constexpr auto bias_args = TensorAccessorArgs<0>();
    const auto bias = TensorAccessor(bias_args, bias_address, bias_row_tile_bytes);
    constexpr auto b_args = TensorAccessorArgs<bias_args.next_compile_time_args_offset()>();
    const auto b = TensorAccessor(b_args, b_address, b_tile_bytes);
    constexpr auto c_args = TensorAccessorArgs<b_args.next_compile_time_args_offset()>();
    const auto c = TensorAccessor(c_args, c_address, out_tile_bytes);

    for (uint32_t batch = 0; batch < batches; ++batch) {
        for (uint32_t block_row = 0; block_row < block_rows; ++block_row) {
            for (uint32_t block_col = 0; block_col < block_cols; ++block_col) {
                cb_reserve_back(cb_bias_row, bias_row_tiles);
                read_bias(bias, 0, first_col + block_col * block_width);
                noc_async_read_barrier();
                spread_rows<32, 0>(get_write_ptr(cb_bias_row), bias_row_tiles);
                cb_push_back(cb_bias_row, bias_row_tiles);
                for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
                    cb_reserve_back(cb_b, b_tiles);
                    read_b(b, first_batch + batch, chunk, first_col + block_col * block_width);
                    noc_async_read_barrier();
                    if (chunk == chunks - 1) {
                        zero_b_padding();
                    }
                    cb_push_back(cb_b, b_tiles);
                }
                for (uint32_t strip = 0; strip < strips; ++strip) {
                    cb_wait_front(cb_out, out_tiles);
                    write_c(c, first_batch + batch, first_row + block_row * block_height + strip, first_col + block_col * block_width);
                    noc_async_writes_flushed();
                    cb_pop_front(cb_out, out_tiles);
                }
            }
        }
    }
    noc_async_write_barrier();
    noc_async_atomic_barrier();
}
