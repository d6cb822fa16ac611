// Multiplies a block a K chunk at a time, and each chunk a subblock at a time.
// Written by meshloom. Sizes count 32x32 tiles.

#include <cstdint>
#include "api/compute/compute_kernel_hw_startup.h"
#include "api/compute/matmul.h"
#include "api/compute/pack.h"
#include "api/compute/reconfig_data_format.h"
#include "api/compute/tile_move_copy.h"

constexpr uint32_t cb_a = get_named_compile_time_arg_val("cb_a");
constexpr uint32_t cb_b = get_named_compile_time_arg_val("cb_b");
constexpr uint32_t cb_out = get_named_compile_time_arg_val("cb_out");
constexpr uint32_t cb_sums = get_named_compile_time_arg_val("cb_sums");
constexpr uint32_t a_cols = get_named_compile_time_arg_val("a_cols");
constexpr uint32_t a_tiles = get_named_compile_time_arg_val("a_tiles");
constexpr uint32_t b_cols = get_named_compile_time_arg_val("b_cols");
constexpr uint32_t b_tiles = get_named_compile_time_arg_val("b_tiles");
constexpr uint32_t chunk_depth = get_named_compile_time_arg_val("chunk_depth");
constexpr uint32_t chunks = get_named_compile_time_arg_val("chunks");
constexpr uint32_t last_depth = get_named_compile_time_arg_val("last_depth");
constexpr uint32_t out_cols = get_named_compile_time_arg_val("out_cols");
constexpr uint32_t out_tiles = get_named_compile_time_arg_val("out_tiles");
constexpr uint32_t strips = get_named_compile_time_arg_val("strips");
constexpr uint32_t subblock_height = get_named_compile_time_arg_val("subblock_height");
constexpr uint32_t subblock_width = get_named_compile_time_arg_val("subblock_width");
constexpr uint32_t sums_cols = get_named_compile_time_arg_val("sums_cols");
constexpr uint32_t sums_tiles = get_named_compile_time_arg_val("sums_tiles");

// Adds `depth` steps of K to the subblock in DST.
inline void multiply(uint32_t row, uint32_t col, uint32_t depth) {
    for (uint32_t k = 0; k < depth; ++k) {
        const uint32_t a_tile = row * a_cols + k, b_tile = k * b_cols + col;
        matmul_block(cb_a, cb_b, a_tile, b_tile, 0, /*transpose=*/0, subblock_width, subblock_height, a_cols);
    }
}

// Hands DST to the packer. The place counts from the buffer's write pointer.
inline void pack_sums(uint32_t row, uint32_t col) {
    tile_regs_commit();
    tile_regs_wait();
    for (uint32_t r = 0; r < subblock_height; ++r) {
        for (uint32_t c = 0; c < subblock_width; ++c) {
            pack_tile</*out_of_order_output=*/true>(r * subblock_width + c, cb_sums, (row + r) * sums_cols + col + c);
        }
    }
    tile_regs_release();
}

inline void copy_sums(uint32_t row, uint32_t col) {
    for (uint32_t r = 0; r < subblock_height; ++r) {
        for (uint32_t c = 0; c < subblock_width; ++c) {
            copy_tile(cb_sums, (row + r) * sums_cols + col + c, r * subblock_width + c);
        }
    }
}

// Hands DST to the packer. The place counts from the buffer's write pointer.
inline void pack_out(uint32_t row, uint32_t col) {
    tile_regs_commit();
    tile_regs_wait();
    for (uint32_t r = 0; r < subblock_height; ++r) {
        for (uint32_t c = 0; c < subblock_width; ++c) {
            pack_tile</*out_of_order_output=*/true>(r * subblock_width + c, cb_out, (row + r) * out_cols + col + c);
        }
    }
    tile_regs_release();
}

// B goes to the first source register and A to the second.
inline void resume_multiplying() {
    reconfig_data_format(cb_b, cb_a);
    matmul_block_init(cb_a, cb_b, /*transpose=*/0, subblock_width, subblock_height, a_cols);
}

void kernel_main() {
    compute_kernel_hw_startup<SrcOrder::Reverse>(cb_a, cb_b, cb_sums);
    matmul_block_init(cb_a, cb_b, /*transpose=*/0, subblock_width, subblock_height, a_cols);

    cb_reserve_back(cb_sums, strips * sums_tiles);
    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
        cb_wait_front(cb_a, a_tiles);
        cb_wait_front(cb_b, b_tiles);
        if (chunk == 0) {
            pack_reconfig_data_format(cb_sums);
            pack_reconfig_l1_acc(0);
        } else {
            pack_reconfig_data_format(cb_sums);
            pack_reconfig_l1_acc(1);
        }
        for (uint32_t strip = 0; strip < strips; ++strip) {
            tile_regs_acquire();
            if (chunk < chunks - 1) {
                multiply(strip, 0, chunk_depth);
            } else {
                multiply(strip, 0, last_depth);
            }
            pack_sums(strip, 0);
        }
        cb_pop_front(cb_a, a_tiles);
        cb_pop_front(cb_b, b_tiles);
    }
    cb_push_back(cb_sums, strips * sums_tiles);
    pack_reconfig_data_format(cb_out);
    pack_reconfig_l1_acc(0);
    reconfig_data_format(cb_sums, cb_sums);
    copy_init(cb_sums);
    for (uint32_t strip = 0; strip < strips; ++strip) {
        cb_wait_front(cb_sums, sums_tiles);
        cb_reserve_back(cb_out, out_tiles);
        tile_regs_acquire();
        copy_sums(0, 0);
        pack_out(0, 0);
        cb_push_back(cb_out, out_tiles);
        cb_pop_front(cb_sums, sums_tiles);
    }
    resume_multiplying();
}
