// This engine receives b.
// Written by meshloom. Sizes count 32x32 tiles.

#include <cstdint>
#include "api/dataflow/dataflow_api.h"

constexpr uint32_t cb_b = get_named_compile_time_arg_val("cb_b");
constexpr uint32_t b_ready = get_named_compile_time_arg_val("b_ready");
constexpr uint32_t b_tiles = get_named_compile_time_arg_val("b_tiles");
constexpr uint32_t b_valid = get_named_compile_time_arg_val("b_valid");
constexpr uint32_t chunks = get_named_compile_time_arg_val("chunks");

inline volatile tt_l1_ptr uint32_t* semaphore(uint32_t id) {
    return reinterpret_cast<volatile tt_l1_ptr uint32_t*>(get_semaphore(id));
}

void kernel_main() {
    const uint32_t sender_x = get_arg_val<uint32_t>(0);
    const uint32_t sender_y = get_arg_val<uint32_t>(1);

    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
        cb_reserve_back(cb_b, b_tiles);
        noc_semaphore_set(semaphore(b_valid), 0);
        noc_semaphore_inc(get_noc_addr(sender_x, sender_y, get_semaphore(b_ready)), 1);
        noc_semaphore_wait(semaphore(b_valid), 1);
        cb_push_back(cb_b, b_tiles);
    }
    noc_async_write_barrier();
    noc_async_atomic_barrier();
}
