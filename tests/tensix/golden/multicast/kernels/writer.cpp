// This engine receives a; writes c.
// Written by meshloom. Sizes count 32x32 tiles.

#include <cstdint>
#include "api/dataflow/dataflow_api.h"

constexpr uint32_t cb_a = get_named_compile_time_arg_val("cb_a");
constexpr uint32_t cb_out = get_named_compile_time_arg_val("cb_out");
constexpr uint32_t a_ready = get_named_compile_time_arg_val("a_ready");
constexpr uint32_t a_tiles = get_named_compile_time_arg_val("a_tiles");
constexpr uint32_t a_valid = get_named_compile_time_arg_val("a_valid");
constexpr uint32_t c_height = get_named_compile_time_arg_val("c_height");
constexpr uint32_t c_width = get_named_compile_time_arg_val("c_width");
constexpr uint32_t chunks = get_named_compile_time_arg_val("chunks");
constexpr uint32_t out_cols = get_named_compile_time_arg_val("out_cols");
constexpr uint32_t out_rows = get_named_compile_time_arg_val("out_rows");
constexpr uint32_t out_tile_bytes = get_named_compile_time_arg_val("out_tile_bytes");
constexpr uint32_t out_tiles = get_named_compile_time_arg_val("out_tiles");
constexpr uint32_t strips = get_named_compile_time_arg_val("strips");

inline volatile tt_l1_ptr uint32_t* semaphore(uint32_t id) {
    return reinterpret_cast<volatile tt_l1_ptr uint32_t*>(get_semaphore(id));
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
    const uint32_t c_address = get_arg_val<uint32_t>(0);
    const uint32_t first_row = get_arg_val<uint32_t>(1);
    const uint32_t first_col = get_arg_val<uint32_t>(2);
    const uint32_t sender_x = get_arg_val<uint32_t>(3);
    const uint32_t sender_y = get_arg_val<uint32_t>(4);
    constexpr auto c_args = TensorAccessorArgs<0>();
    const auto c = TensorAccessor(c_args, c_address, out_tile_bytes);

    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
        cb_reserve_back(cb_a, a_tiles);
        noc_semaphore_set(semaphore(a_valid), 0);
        noc_semaphore_inc(get_noc_addr(sender_x, sender_y, get_semaphore(a_ready)), 1);
        noc_semaphore_wait(semaphore(a_valid), 1);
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
