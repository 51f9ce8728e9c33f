// Products with a slab of a matrix, whose outputs begin at column `first`, and lookups in one.
//
// Every kernel sums an output in one order. Its inputs are cut into SEGMENTS runs, each run is summed from its start
// with FMA, and the runs' sums are added from the first to the last. So a row has the same bits in any step.

#define PRODUCT global const uchar *matrix, int first, int inputs, global const float *x, global const float *bias, ENDING
#define product matrix, first, inputs, x, bias, ending

INLINE int segment_length(int inputs) { return (inputs + 32 * SEGMENTS - 1) / (32 * SEGMENTS) * 32; }

INLINE void finish_vector(floatN sum, size_t row, int vector, PRODUCT) {
    float lanes[LANES];
    JOIN(vstore, LANES)(sum, 0, lanes);
    for (int lane = 0, column = first + vector * LANES; lane < LANES && column < width; ++lane, ++column)
        finish(bias ? lanes[lane] + bias[column] : lanes[lane], row, column, ending);
}

// A work-item takes one segment of one vector of outputs, and uses each weight for all the rows.
INLINE void few_rows(const int rows, local floatN sums[][SEGMENTS][PANEL_ITEMS], PRODUCT) {
    const int vector = get_global_id(0), segment = get_local_id(1), length = segment_length(inputs);
    const size_t top = get_global_id(2) * rows;
    floatN own[8];
    UNROLLED for (int row = 0; row < rows; ++row) own[row] = 0;
    for (int k = segment * length; k < min((segment + 1) * length, inputs); k += 32) {
        const Block block = block_of(matrix, inputs, vector, k);
        const int group = k % BLOCK_VALUES & ~31;
        UNROLLED for (int part = 0; part < 32; part += 16) {
            const Scale scale = scale_of(block, group + part);
            UNROLLED for (int i = part; i < part + 16; i += 4) {
                floatN w[4];
                decode(block, scale, group + i, w);
                UNROLLED for (int row = 0; row < rows; ++row) {
                    const float4 v = *(global const float4*)(x + row_at(top + row, inputs) + k + i);
                    own[row] = fma(w[0], (floatN)v.x, own[row]);
                    own[row] = fma(w[1], (floatN)v.y, own[row]);
                    own[row] = fma(w[2], (floatN)v.z, own[row]);
                    own[row] = fma(w[3], (floatN)v.w, own[row]);
                }
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; ++row) sums[row][segment][get_local_id(0)] = own[row];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int row = segment; row < rows; row += SEGMENTS) {
        floatN total = 0;
        for (int i = 0; i < SEGMENTS; ++i) total += sums[row][i][get_local_id(0)];
        finish_vector(total, top + row, vector, product);
    }
}

#define FEW_ROWS(count)                                                \
    kernel GROUP_OF(PANEL_ITEMS, SEGMENTS) void rows##count(PRODUCT) { \
        local floatN sums[count][SEGMENTS][PANEL_ITEMS];               \
        few_rows(count, sums, product);                                \
    }
FEW_ROWS(1) FEW_ROWS(2) FEW_ROWS(4) FEW_ROWS(8)

// A work-group decodes 32 inputs' weights at a time into local memory. An item takes one vector of outputs in 4 rows.
kernel GROUP_OF(TILE_WIDTH, TILE_HEIGHT) void tiles(PRODUCT) {
    local floatN weights[32][TILE_WIDTH];
    local float values[4 * TILE_HEIGHT][33];  // the odd width keeps rows out of each other's banks
    const int across = get_local_id(0), down = get_local_id(1), item = down * TILE_WIDTH + across;
    const int length = segment_length(inputs);
    const size_t top = get_group_id(1) * 4 * TILE_HEIGHT;
    floatN own[4] = {0, 0, 0, 0}, totals[4] = {0, 0, 0, 0};
    for (int k = 0; k < inputs; k += 32) {
        const Block block = block_of(matrix, inputs, get_global_id(0), k);
        for (int i = 4 * down; i < 32; i += 4 * TILE_HEIGHT) {
            floatN w[4];
            decode(block, scale_of(block, k % BLOCK_VALUES + i), k % BLOCK_VALUES + i, w);
            UNROLLED for (int j = 0; j < 4; ++j) weights[i + j][across] = w[j];
        }
        for (int i = item; i < 4 * TILE_HEIGHT * 8; i += TILE_WIDTH * TILE_HEIGHT)
            vstore4(((global const float4*)(x + row_at(top + i / 8, inputs) + k))[i % 8], i % 8, values[i / 8]);
        barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 4
        for (int i = 0; i < 32; ++i) {
            UNROLLED for (int row = 0; row < 4; ++row)
                own[row] = fma(weights[i][across], (floatN)values[4 * down + row][i], own[row]);
        }
        if ((k + 32) % length == 0) {
            UNROLLED for (int row = 0; row < 4; ++row) totals[row] += own[row], own[row] = 0;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    UNROLLED for (int row = 0; row < 4; ++row) totals[row] += own[row];
    for (int row = 0; row < 4; ++row) finish_vector(totals[row], top + 4 * down + row, get_global_id(0), product);
}

// Looks up the token, or a `part` of the position that is not negative. With `takes_given`, a given row is left alone.
kernel void look_up(global const Row* step, global const uchar* matrix, int first, int count, int part, int takes_given,
                    float factor, global float* out, int width) {
    const int k = 4 * get_global_id(0), row = get_global_id(1), token = step[row].token;
    const int index = (part < 0 ? max(token, 0) : step[row].position[part]) - first;
    if (k >= width || index < 0 || index >= count || (takes_given && token < 0)) return;
    const Block block = block_of(matrix, width, index / LANES, k);
    floatN w[4];
    decode(block, scale_of(block, k % BLOCK_VALUES), k % BLOCK_VALUES, w);
    for (int i = 0; i < 4 && k + i < width; ++i) out[row_at(row, width) + k + i] = factor * ((float*)&w[i])[index % LANES];
}
