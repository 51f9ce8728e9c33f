// The ops in which each row stands alone. The second index of the grid is the row.

// `x` may be one value wide.
kernel void combine(global const float* x, int x_width, ENDING) {
    const int column = get_global_id(0), row = get_global_id(1);
    const int own = x_width == width ? column : column / (width / x_width);
    if (column < width) finish(x[row_at(row, x_width) + own], row, column, ending);
}

// Copies `count` values to column `to`: `size` of every `period`, from `first` on. An `x_width` of 0 is a constant.
kernel void copy_columns(global const float* x, int x_width, int first, int size, int period, int count, int to,
                         global float* out, int width) {
    const int column = get_global_id(0), row = get_global_id(1);
    if (column >= count) return;
    out[row_at(row, width) + to + column] = x[row_at(row, x_width) + column / size * period + first + column % size];
}

// Takes floats of the upload. A row that has none of this kind gets `otherwise`, or zeros.
kernel void uploaded(global const Row* step, int kind, int first, global const float* otherwise, global float* out,
                     int width) {
    const int column = get_global_id(0), row = get_global_id(1), at = step[row].floats[kind];
    if (column >= width) return;
    const float usual = otherwise ? otherwise[column] : 0;
    out[row_at(row, width) + column] = at ? ((global const float*)step)[at + first + column] : usual;
}

// The grid's offset is the first output to take.
kernel void select_outputs(global const Row* step, global const float* x, global float* out, int width) {
    const int column = get_global_id(0), output = get_global_id(1), row = output - get_global_offset(1);
    if (column < width) out[row_at(row, width) + column] = x[row_at(step[output].output, width) + column];
}

INLINE float group_sum(float own, local float* sums) {
    sums[get_local_id(0)] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    float total = 0;
    for (int i = 0; i < TEAM; ++i) total += sums[i];
    return total;
}

// A work-group takes one run of `size` values.
kernel GROUP_OF(TEAM, 1) void norm(global const float* x, global const float* weight, global const float* bias,
                                   int size, float epsilon, int centred, global float* out, int width) {
    local float sums[TEAM], squares[TEAM];
    const size_t at = row_at(get_global_id(1), width) + get_group_id(0) * size;
    float own = 0;
    for (int i = get_local_id(0); centred && i < size; i += TEAM) own += x[at + i];
    const float mean = group_sum(own, sums) / size;
    own = 0;
    for (int i = get_local_id(0); i < size; i += TEAM) own = fma(x[at + i] - mean, x[at + i] - mean, own);
    const float factor = 1 / sqrt(group_sum(own, squares) / size + epsilon);
    for (int i = get_local_id(0); i < size; i += TEAM)
        out[at + i] = fma((x[at + i] - mean) * factor, weight[i], bias ? bias[i] : 0);
}

// The cosine and the sine of each pair's angle, which all layers share.
kernel void turns(global const Row* step, global const float* frequencies, global const int* parts, float scale,
                  global float* out, int width) {
    const int pair = get_global_id(0), row = get_global_id(1);
    if (2 * pair >= width) return;
    const float angle = step[row].position[parts[pair]] * frequencies[pair];
    vstore2(scale * (float2)(cos(angle), sin(angle)), pair, out + row_at(row, width));
}

kernel void scale_by_position(global const Row* step, global const float* x, int period, float strength,
                              global float* out, int width) {
    const int column = get_global_id(0), row = get_global_id(1);
    if (column >= width) return;
    const size_t at = row_at(row, width) + column;
    out[at] = x[at] * (1 + strength * log((float)(1 + step[row].position[0] / period)));
}

kernel void rope(global const float* x, global const float* turns, int pairs, int head_size, int interleaved,
                 global float* out, int width) {
    const int column = get_global_id(0), row = get_global_id(1), within = column % head_size;
    if (column >= width) return;
    const size_t at = row_at(row, width) + column;
    float value = x[at];
    if (within < 2 * pairs) {
        const int second = interleaved ? within & 1 : within >= pairs, apart = interleaved ? 1 : pairs;
        const float2 turn = vload2(interleaved ? within / 2 : within % pairs, turns + row_at(row, 2 * pairs));
        value = fma(value, turn.x, (second ? x[at - apart] : -x[at + apart]) * turn.y);
    }
    out[at] = value;
}
