// One layer's pages, for heads of HEAD_SIZE values that are padded to PADDED, in runs of RUN.
//
// A page holds each head's keys, dimension by dimension, and then its values, token by token: so in both passes of
// attention neighbouring work-items read neighbouring cells. KEY_BYTES and VALUE_BYTES are 4, 2, or 1 for Q8_0, whose
// scales follow its bytes in the same order.
//
// A sequence's page tables are interleaved. There are PAGE_GROUPS of them, and this layer's is number PAGE_GROUP.

#define PAGE 64
#define PLANE_BYTES(bytes) (PAGE * PADDED * (bytes) + ((bytes) == 1) * PAGE * PADDED / 16)
#define SCALES(plane) ((global half*)((plane) + PAGE * PADDED))
#define KEY_AT(token, d) ((d) * PAGE + (token)), ((d) / 32 * PAGE + (token))
#define VALUE_AT(token, d) ((token) * PADDED + (d)), (((token) * PADDED + (d)) / 32)

INLINE global uchar* keys_of(global uchar* pool, global const Row* step, int row, int cell, int head, int heads) {
    const size_t page = ((global const int*)step)[step[row].pages + cell / PAGE * PAGE_GROUPS + PAGE_GROUP];
    return pool + (page * heads + head) * (PLANE_BYTES(KEY_BYTES) + PLANE_BYTES(VALUE_BYTES));
}

INLINE float read_cell(const int bytes, global uchar* plane, int at, int scale_at) {
    if (bytes == 4) return ((global float*)plane)[at];
    return bytes == 2 ? vload_half(at, (global half*)plane) : (char)plane[at] * vload_half(scale_at, SCALES(plane));
}

INLINE void write_cell(const int bytes, global uchar* plane, int at, int scale_at, float value, float largest) {
    if (bytes == 4) {
        ((global float*)plane)[at] = value;
    } else if (bytes == 2) {
        vstore_half_rte(value, at, (global half*)plane);
    } else {
        vstore_half_rte(largest / 127, scale_at, SCALES(plane));
        plane[at] = convert_char_sat_rte(largest > 0 ? value / largest * 127 : 0);
    }
}

// A work-item takes one run of one head.
kernel void store(global const Row* step, global uchar* pool, global const float* key, global const float* value,
                  int heads) {
    const int head = get_global_id(0) / (PADDED / RUN), first = get_global_id(0) % (PADDED / RUN) * RUN;
    const int row = get_global_id(1), token = step[row].cell % PAGE;
    if (head >= heads) return;
    global uchar* keys = keys_of(pool, step, row, step[row].cell, head, heads);
    const size_t at = row_at(row, heads * HEAD_SIZE) + head * HEAD_SIZE;
    float2 largest = 0;
    for (int d = first; d < min(first + RUN, HEAD_SIZE); ++d)
        largest = fmax(largest, fabs((float2)(key[at + d], value[at + d])));
    for (int d = first; d < first + RUN; ++d) {
        const float2 both = d < HEAD_SIZE ? (float2)(key[at + d], value[at + d]) : 0;
        write_cell(KEY_BYTES, keys, KEY_AT(token, d), both.x, largest.x);
        write_cell(VALUE_BYTES, keys + PLANE_BYTES(KEY_BYTES), VALUE_AT(token, d), both.y, largest.y);
    }
}

// Reads each row's `origin`, for a move.
kernel void recall(global const Row* step, global uchar* pool, global float* key, global float* value, int heads) {
    const int column = get_global_id(0), d = column % HEAD_SIZE, row = get_global_id(1);
    if (column >= heads * HEAD_SIZE) return;
    const int token = step[row].origin % PAGE;
    global uchar* keys = keys_of(pool, step, row, step[row].origin, column / HEAD_SIZE, heads);
    const size_t at = row_at(row, heads * HEAD_SIZE) + column;
    key[at] = read_cell(KEY_BYTES, keys, KEY_AT(token, d));
    value[at] = read_cell(VALUE_BYTES, keys + PLANE_BYTES(KEY_BYTES), VALUE_AT(token, d));
}
