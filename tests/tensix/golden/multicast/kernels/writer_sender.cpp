// This engine reads a and multicasts it; writes c.
// Written by meshloom. Sizes count 32x32 tiles.

#include <cstdint>
#include "api/dataflow/dataflow_api.h"

constexpr uint32_t cb_a = get_named_compile_time_arg_val("cb_a");
constexpr uint32_t cb_out = get_named_compile_time_arg_val("cb_out");
constexpr uint32_t a_cols = get_named_compile_time_arg_val("a_cols");
constexpr uint32_t a_height = get_named_compile_time_arg_val("a_height");
constexpr uint32_t a_ready = get_named_compile_time_arg_val("a_ready");
constexpr uint32_t a_rows = get_named_compile_time_arg_val("a_rows");
constexpr uint32_t a_tile_bytes = get_named_compile_time_arg_val("a_tile_bytes");
constexpr uint32_t a_tiles = get_named_compile_time_arg_val("a_tiles");
constexpr uint32_t a_valid = get_named_compile_time_arg_val("a_valid");
constexpr uint32_t a_width = get_named_compile_time_arg_val("a_width");
constexpr uint32_t c_height = get_named_compile_time_arg_val("c_height");
constexpr uint32_t c_width = get_named_compile_time_arg_val("c_width");
constexpr uint32_t chunk_depth = get_named_compile_time_arg_val("chunk_depth");
constexpr uint32_t chunks = get_named_compile_time_arg_val("chunks");
constexpr uint32_t last_k_kept = get_named_compile_time_arg_val("last_k_kept");
constexpr uint32_t last_k_tile = get_named_compile_time_arg_val("last_k_tile");
constexpr uint32_t out_cols = get_named_compile_time_arg_val("out_cols");
constexpr uint32_t out_rows = get_named_compile_time_arg_val("out_rows");
constexpr uint32_t out_tile_bytes = get_named_compile_time_arg_val("out_tile_bytes");
constexpr uint32_t out_tiles = get_named_compile_time_arg_val("out_tiles");
constexpr uint32_t strips = get_named_compile_time_arg_val("strips");

inline volatile tt_l1_ptr uint32_t* semaphore(uint32_t id) {
    return reinterpret_cast<volatile tt_l1_ptr uint32_t*>(get_semaphore(id));
}

// Starts to read a block of a. Tiles past its edges are left out.
template <typename Tensor>
void read_a(const Tensor& a, uint32_t row, uint32_t col) {
    const uint32_t slot = get_write_ptr(cb_a);
    for (uint32_t i = 0; i < a_rows && row + i < a_height; ++i) {
        for (uint32_t j = 0; j < a_cols && col + j < a_width; ++j) {
            const uint32_t page = (row + i) * a_width + col + j;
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
        clear_tile<16, 0>(slot + (i * a_cols + last_k_tile) * a_tile_bytes, 32, last_k_kept);
    }
}

// Starts to write a block of c. Tiles past its edges are left out.
template <typename Tensor>
void write_c(const Tensor& c, uint32_t row, uint32_t col) {
    const uint32_t slot = get_read_ptr(cb_out);
    for (uint32_t i = 0; i < out_rows && row + i < c_height; ++i) {
        for (uint32_t j = 0; j < out_cols && col + j < c_width; ++j) {
            const uint32_t page = (row + i) * c_width + col + j;
            const uint32_t address = slot + (i * out_cols + j) * out_tile_bytes;
            noc_async_write_page(page, c, address);
        }
    }
}

void kernel_main() {
    const uint32_t a_address = get_arg_val<uint32_t>(0);
    const uint32_t c_address = get_arg_val<uint32_t>(1);
    const uint32_t first_row = get_arg_val<uint32_t>(2);
    const uint32_t first_col = get_arg_val<uint32_t>(3);
    const uint32_t start_x = get_arg_val<uint32_t>(4);
    const uint32_t start_y = get_arg_val<uint32_t>(5);
    const uint32_t end_x = get_arg_val<uint32_t>(6);
    const uint32_t end_y = get_arg_val<uint32_t>(7);
    const uint32_t num_dests = get_arg_val<uint32_t>(8);
    constexpr auto a_args = TensorAccessorArgs<0>();
    const auto a = TensorAccessor(a_args, a_address, a_tile_bytes);
    constexpr auto c_args = TensorAccessorArgs<a_args.next_compile_time_args_offset()>();
    const auto c = TensorAccessor(c_args, c_address, out_tile_bytes);
    // The rectangle starts at the corner that this engine's NOC reaches first.
    const auto receivers = [=](uint32_t address) {
        return get_noc_multicast_addr(start_x, start_y, end_x, end_y, address);
    };
    noc_semaphore_set(semaphore(a_valid), 1);

    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
        cb_reserve_back(cb_a, a_tiles);
        read_a(a, first_row, chunk * chunk_depth);
        noc_async_read_barrier();
        if (chunk == chunks - 1) {
            zero_a_padding();
        }
        noc_semaphore_wait(semaphore(a_ready), num_dests);
        noc_semaphore_set(semaphore(a_ready), 0);
        const uint32_t a_slot = get_write_ptr(cb_a);
        noc_async_write_multicast(a_slot, receivers(a_slot), a_tiles * a_tile_bytes, num_dests, /*linked=*/true);
        noc_async_writes_flushed();
        noc_semaphore_set_multicast(get_semaphore(a_valid), receivers(get_semaphore(a_valid)), num_dests);
        cb_push_back(cb_a, a_tiles);
    }
    for (uint32_t strip = 0; strip < strips; ++strip) {
        cb_wait_front(cb_out, out_tiles);
        write_c(c, first_row + strip, first_col);
        noc_async_writes_flushed();
        cb_pop_front(cb_out, out_tiles);
    }
    noc_async_write_barrier();
    noc_async_atomic_barrier();
}
