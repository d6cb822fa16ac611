// This engine reads b and multicasts it.
// Written by meshloom. Sizes count 32x32 tiles.

#include <cstdint>
#include "api/dataflow/dataflow_api.h"

constexpr uint32_t cb_b = get_named_compile_time_arg_val("cb_b");
constexpr uint32_t b_cols = get_named_compile_time_arg_val("b_cols");
constexpr uint32_t b_height = get_named_compile_time_arg_val("b_height");
constexpr uint32_t b_ready = get_named_compile_time_arg_val("b_ready");
constexpr uint32_t b_rows = get_named_compile_time_arg_val("b_rows");
constexpr uint32_t b_tile_bytes = get_named_compile_time_arg_val("b_tile_bytes");
constexpr uint32_t b_tiles = get_named_compile_time_arg_val("b_tiles");
constexpr uint32_t b_valid = get_named_compile_time_arg_val("b_valid");
constexpr uint32_t b_width = get_named_compile_time_arg_val("b_width");
constexpr uint32_t chunk_depth = get_named_compile_time_arg_val("chunk_depth");
constexpr uint32_t chunks = get_named_compile_time_arg_val("chunks");
constexpr uint32_t last_k_kept = get_named_compile_time_arg_val("last_k_kept");
constexpr uint32_t last_k_tile = get_named_compile_time_arg_val("last_k_tile");

inline volatile tt_l1_ptr uint32_t* semaphore(uint32_t id) {
    return reinterpret_cast<volatile tt_l1_ptr uint32_t*>(get_semaphore(id));
}

// Starts to read a block of b. Tiles past its edges are left out.
template <typename Tensor>
void read_b(const Tensor& b, uint32_t row, uint32_t col) {
    const uint32_t slot = get_write_ptr(cb_b);
    for (uint32_t i = 0; i < b_rows && row + i < b_height; ++i) {
        for (uint32_t j = 0; j < b_cols && col + j < b_width; ++j) {
            const uint32_t page = (row + i) * b_width + col + j;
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
        clear_tile<16, 0>(slot + (last_k_tile * b_cols + i) * b_tile_bytes, last_k_kept, 32);
    }
}

void kernel_main() {
    const uint32_t b_address = get_arg_val<uint32_t>(0);
    const uint32_t first_col = get_arg_val<uint32_t>(1);
    const uint32_t start_x = get_arg_val<uint32_t>(2);
    const uint32_t start_y = get_arg_val<uint32_t>(3);
    const uint32_t end_x = get_arg_val<uint32_t>(4);
    const uint32_t end_y = get_arg_val<uint32_t>(5);
    const uint32_t num_dests = get_arg_val<uint32_t>(6);
    constexpr auto b_args = TensorAccessorArgs<0>();
    const auto b = TensorAccessor(b_args, b_address, b_tile_bytes);
    // The rectangle starts at the corner that this engine's NOC reaches first.
    const auto receivers = [=](uint32_t address) {
        return get_noc_multicast_addr(start_x, start_y, end_x, end_y, address);
    };
    noc_semaphore_set(semaphore(b_valid), 1);

    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
        cb_reserve_back(cb_b, b_tiles);
        read_b(b, chunk * chunk_depth, first_col);
        noc_async_read_barrier();
        if (chunk == chunks - 1) {
            zero_b_padding();
        }
        noc_semaphore_wait(semaphore(b_ready), num_dests);
        noc_semaphore_set(semaphore(b_ready), 0);
        const uint32_t b_slot = get_write_ptr(cb_b);
        noc_async_write_multicast(b_slot, receivers(b_slot), b_tiles * b_tile_bytes, num_dests, /*linked=*/true);
        noc_async_writes_flushed();
        noc_semaphore_set_multicast(get_semaphore(b_valid), receivers(get_semaphore(b_valid)), num_dests);
        cb_push_back(cb_b, b_tiles);
    }
    noc_async_write_barrier();
    noc_async_atomic_barrier();
}
