// Multiplies a block a K chunk at a time, and each chunk a subblock at a time.
// Written by meshloom. Sizes count 32x32 tiles.

#include <cstdint>
#include "api/compute/compute_kernel_hw_startup.h"
#include "api/compute/matmul.h"
#include "api/compute/pack.h"
#include "api/compute/reconfig_data_format.h"
#include "api/compute/transpose.h"
#include "api/compute/tile_move_copy.h"

constexpr uint32_t cb_a = get_named_compile_time_arg_val("cb_a");
constexpr uint32_t cb_a_upright = get_named_compile_time_arg_val("cb_a_upright");
constexpr uint32_t cb_b = get_named_compile_time_arg_val("cb_b");
constexpr uint32_t cb_bias_row = get_named_compile_time_arg_val("cb_bias_row");
constexpr uint32_t cb_out = get_named_compile_time_arg_val("cb_out");
constexpr uint32_t cb_sums = get_named_compile_time_arg_val("cb_sums");
constexpr uint32_t a_cols = get_named_compile_time_arg_val("a_cols");
constexpr uint32_t a_tiles = get_named_compile_time_arg_val("a_tiles");
constexpr uint32_t a_upright_cols = get_named_compile_time_arg_val("a_upright_cols");
constexpr uint32_t a_upright_tiles = get_named_compile_time_arg_val("a_upright_tiles");
constexpr uint32_t b_cols = get_named_compile_time_arg_val("b_cols");
constexpr uint32_t b_tiles = get_named_compile_time_arg_val("b_tiles");
constexpr uint32_t batches = get_named_compile_time_arg_val("batches");
constexpr uint32_t bias_row_cols = get_named_compile_time_arg_val("bias_row_cols");
constexpr uint32_t bias_row_tiles = get_named_compile_time_arg_val("bias_row_tiles");
constexpr uint32_t block_cols = get_named_compile_time_arg_val("block_cols");
constexpr uint32_t block_rows = get_named_compile_time_arg_val("block_rows");
constexpr uint32_t chunk_depth = get_named_compile_time_arg_val("chunk_depth");
constexpr uint32_t chunks = get_named_compile_time_arg_val("chunks");
constexpr uint32_t out_cols = get_named_compile_time_arg_val("out_cols");
constexpr uint32_t out_tiles = get_named_compile_time_arg_val("out_tiles");
constexpr uint32_t strips = get_named_compile_time_arg_val("strips");
constexpr uint32_t subblock_height = get_named_compile_time_arg_val("subblock_height");
constexpr uint32_t subblock_width = get_named_compile_time_arg_val("subblock_width");
constexpr uint32_t sums_cols = get_named_compile_time_arg_val("sums_cols");
constexpr uint32_t sums_tiles = get_named_compile_time_arg_val("sums_tiles");

inline void transpose_a(uint32_t row, uint32_t col) {
    for (uint32_t r = 0; r < subblock_height; ++r) {
        for (uint32_t c = 0; c < 1; ++c) {
            transpose_tile(cb_a, (row + r) * a_cols + col + c, r * 1 + c);
        }
    }
}

// Hands DST to the packer. The place counts from the buffer's write pointer.
inline void pack_a_upright(uint32_t row, uint32_t col) {
    tile_regs_commit();
    tile_regs_wait();
    for (uint32_t r = 0; r < subblock_height; ++r) {
        for (uint32_t c = 0; c < 1; ++c) {
            pack_tile</*out_of_order_output=*/true>(r * 1 + c, cb_a_upright, (row + r) * a_upright_cols + col + c);
        }
    }
    tile_regs_release();
}

// B goes to the first source register and A to the second.
inline void resume_multiplying() {
    reconfig_data_format(cb_b, cb_a_upright);
    matmul_block_init(cb_a_upright, cb_b, /*transpose=*/1, subblock_width, subblock_height, a_upright_cols);
}

inline void copy_bias_row(uint32_t row, uint32_t col) {
    for (uint32_t r = 0; r < subblock_height; ++r) {
        for (uint32_t c = 0; c < subblock_width; ++c) {
            copy_tile(cb_bias_row, row * bias_row_cols + col + c, r * subblock_width + c);
        }
    }
}

inline void copy_sums(uint32_t row, uint32_t col) {
    for (uint32_t r = 0; r < subblock_height; ++r) {
        for (uint32_t c = 0; c < subblock_width; ++c) {
            copy_tile(cb_sums, (row + r) * sums_cols + col + c, r * subblock_width + c);
        }
    }
}

// Adds `depth` steps of K to the subblock in DST.
inline void multiply(uint32_t row, uint32_t col, uint32_t depth) {
    for (uint32_t k = 0; k < depth; ++k) {
        const uint32_t a_tile = row * a_upright_cols + k, b_tile = k * b_cols + col;
        matmul_block(cb_a_upright, cb_b, a_tile, b_tile, 0, /*transpose=*/1, subblock_width, subblock_height, a_upright_cols);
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

void kernel_main() {
    compute_kernel_hw_startup<SrcOrder::Reverse>(cb_a_upright, cb_b, cb_a_upright);
    matmul_block_init(cb_a_upright, cb_b, /*transpose=*/1, subblock_width, subblock_height, a_upright_cols);

    for (uint32_t batch = 0; batch < batches; ++batch) {
        for (uint32_t block_row = 0; block_row < block_rows; ++block_row) {
            for (uint32_t block_col = 0; block_col < block_cols; ++block_col) {
                cb_wait_front(cb_bias_row, bias_row_tiles);
                for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
                    cb_wait_front(cb_a, a_tiles);
                    cb_reserve_back(cb_a_upright, a_upright_tiles);
                    pack_reconfig_data_format(cb_a_upright);
                    pack_relu_config(ReluConfig::none());
                    reconfig_data_format(cb_a, cb_a);
                    transpose_init(cb_a);
                    for (uint32_t strip = 0; strip < strips; ++strip) {
                        tile_regs_acquire();
                        transpose_a(strip, 0);
                        pack_a_upright(strip, 0);
                    }
                    resume_multiplying();
                    cb_push_back(cb_a_upright, a_upright_tiles);
                    cb_pop_front(cb_a, a_tiles);
                    cb_wait_front(cb_a_upright, a_upright_tiles);
                    cb_wait_front(cb_b, b_tiles);
                    if (chunk < chunks - 1) {
                        pack_reconfig_data_format(cb_sums);
                        pack_relu_config(ReluConfig::none());
                    } else {
                        pack_reconfig_data_format(cb_out);
                        pack_relu_config(ReluConfig::zero());
                    }
                    for (uint32_t strip = 0; strip < strips; ++strip) {
                        if (chunk == chunks - 1) {
                            cb_reserve_back(cb_out, out_tiles);
                        }
                        tile_regs_acquire();
                        if (chunk == 0) {
                            reconfig_data_format(cb_bias_row, cb_bias_row);
                            copy_init(cb_bias_row);
                            copy_bias_row(0, 0);
                            resume_multiplying();
                        } else {
                            reconfig_data_format(cb_sums, cb_sums);
                            copy_init(cb_sums);
                            cb_wait_front(cb_sums, sums_tiles);
                            copy_sums(0, 0);
                            cb_pop_front(cb_sums, sums_tiles);
                            resume_multiplying();
                        }
                        multiply(strip, 0, chunk_depth);
                        if (chunk < chunks - 1) {
                            cb_reserve_back(cb_sums, sums_tiles);
                            pack_sums(0, 0);
                            cb_push_back(cb_sums, sums_tiles);
                        } else {
                            pack_out(0, 0);
                        }
                        if (chunk == chunks - 1) {
                            cb_push_back(cb_out, out_tiles);
                        }
                    }
                    cb_pop_front(cb_a_upright, a_upright_tiles);
                    cb_pop_front(cb_b, b_tiles);
                }
                cb_pop_front(cb_bias_row, bias_row_tiles);
            }
        }
    }
    pack_reconfig_data_format(cb_out);
    pack_relu_config(ReluConfig::none());
}
