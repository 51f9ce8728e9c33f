// Attention over the pages of `cells.cl`.
//
// A query's pages are dealt out to SPLITS work-groups by their place in the sequence. Each goes through its own in
// order, and `merge` adds the results in order. A cell that a query does not see has a weight of exactly zero. So
// nothing depends on which other queries share the work-group.

#define PARTIAL (PADDED + 2)  // a split's weighted sum of values, its top score, and the sum of its weights

#if CELL_LANES == 1
#define floatC float
#define LOAD(at) (*(at))
#define STORE(value, at) (*(at) = (value))
#define read_cells(bytes, plane, at, each) read_cell(bytes, plane, at)
#else
#define floatC JOIN(float, CELL_LANES)
#define LOAD(at) JOIN(vload, CELL_LANES)(0, at)
#define STORE(value, at) JOIN(vstore, CELL_LANES)(value, 0, at)
#define LOAD_HALVES(at) JOIN(vloada_half, CELL_LANES)(0, at)

// Neighbouring keys have a scale each, and neighbouring values share one.
INLINE floatC read_cells(const int bytes, global uchar* plane, int at, int scale_at, const bool each) {
    if (bytes == 4) return LOAD((global float*)plane + at);
    if (bytes == 2) return LOAD_HALVES((global half*)plane + at);
    const floatC scales = each ? LOAD_HALVES(SCALES(plane) + scale_at) : (floatC)vload_half(scale_at, SCALES(plane));
    return scales * JOIN(convert_, floatC)(LOAD((global char*)plane + at));
}
#endif

#define EACH_QUERY UNROLLED for (int q = 0; q < QUERIES; ++q) if (q < count)

INLINE int first_seen(global const Row* row, int window) { return window ? max(row->cell + 1 - window, 0) : 0; }

// A work-group loads a cell once for up to QUERIES queries: the heads that share it, in consecutive rows of a span.
// The grid is (key head and bundle of its `sharing` heads, split, row), and the first of those rows works for them all.
kernel GROUP_OF(TEAM, 1) void attend(global const Row* step, global uchar* pool, global const float* query, int heads,
                                     int sharing, float scale, int window, int ahead, float cap,
                                     global const float* slopes, global float* partials) {
    local float queries[QUERIES][PADDED], sums[QUERIES][PADDED], weights[QUERIES][PAGE];
    local float tops[QUERIES], totals[QUERIES], fades[QUERIES];
    const int item = get_local_id(0), split = get_group_id(1), top = get_group_id(2);
    const int bundles = (sharing + QUERIES - 1) / QUERIES, bundle = get_group_id(0) % bundles;
    const int key_head = get_group_id(0) / bundles, first_head = key_head * sharing + bundle * QUERIES;
    const int across = min(sharing - bundle * QUERIES, QUERIES), height = max(QUERIES / sharing, 1);
    const int rows = step[top].before % height ? 0 : min(height, step[top].left), count = rows * across;
    const int begin = first_seen(step + top, window), end = rows ? step[top + rows - 1].sees : 0;

    for (int q = 0; q < count; ++q) {
        const size_t at = row_at(top + q / across, heads * HEAD_SIZE) + (first_head + q % across) * HEAD_SIZE;
        for (int d = item; d < PADDED; d += TEAM) queries[q][d] = d < HEAD_SIZE ? query[at + d] : 0, sums[q][d] = 0;
    }
    for (int q = item; q < count; q += TEAM) tops[q] = -INFINITY, totals[q] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);

    const int first_page = begin / PAGE + (split + SPLITS - begin / PAGE % SPLITS) % SPLITS;
    for (int base = first_page * PAGE; base < end; base += SPLITS * PAGE) {
        global uchar* keys = keys_of(pool, step, top, base, key_head, heads / sharing);
        for (int token = item * CELL_LANES; token < PAGE; token += TEAM * CELL_LANES) {
            floatC scores[QUERIES];
            EACH_QUERY scores[q] = 0;
            for (int d = 0; d < HEAD_SIZE; ++d) {
                const floatC key = read_cells(KEY_BYTES, keys, KEY_AT(token, d), true);
                EACH_QUERY scores[q] = fma(key, (floatC)queries[q][d], scores[q]);
            }
            EACH_QUERY STORE(scale * scores[q], weights[q] + token);
            for (int q = 0; q < count; ++q) {
                global const Row* row = step + top + q / across;
                for (int cell = base + token; cell < base + token + CELL_LANES; ++cell) {
                    float score = weights[q][cell - base];
                    if (cap) score = cap * tanh(score / cap);
                    if (slopes) score -= slopes[first_head + q % across] * (row->cell - cell);
                    const int limit = ahead < 0 ? row->sees : min(row->sees, row->cell + 1 + ahead);
                    weights[q][cell - base] = cell >= first_seen(row, window) && cell < limit ? score : -INFINITY;
                }
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        for (int q = item; q < count; q += TEAM) {
            float highest = tops[q];
            for (int token = 0; token < PAGE; ++token) highest = fmax(highest, weights[q][token]);
            fades[q] = highest == tops[q] ? 1 : exp(tops[q] - highest);
            tops[q] = highest;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        for (int q = 0; q < count; ++q) {
            for (int token = item * CELL_LANES; token < PAGE; token += TEAM * CELL_LANES)
                STORE(exp(LOAD(weights[q] + token) - fmax(tops[q], -FLT_MAX)), weights[q] + token);
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        for (int q = item; q < count; q += TEAM) {
            float total = totals[q] * fades[q];
            for (int token = 0; token < PAGE; ++token) total += weights[q][token];
            totals[q] = total;
        }
        for (int d = item * CELL_LANES; d < PADDED; d += TEAM * CELL_LANES) {
            floatC own[QUERIES];
            EACH_QUERY own[q] = fades[q] * LOAD(sums[q] + d);
            // The other cells may hold anything, and zero times NaN is not zero.
            for (int token = max(begin - base, 0); token < min(end - base, PAGE); ++token) {
                const floatC value = read_cells(VALUE_BYTES, keys + PLANE_BYTES(KEY_BYTES), VALUE_AT(token, d), false);
                EACH_QUERY own[q] = fma(value, (floatC)weights[q][token], own[q]);
            }
            EACH_QUERY STORE(own[q], sums[q] + d);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    for (int q = 0; q < count; ++q) {
        const size_t head = (size_t)(top + q / across) * heads + first_head + q % across;
        for (int d = item; d < PARTIAL; d += TEAM)
            partials[(head * SPLITS + split) * PARTIAL + d] = d < PADDED ? sums[q][d] : d == PADDED ? tops[q] : totals[q];
    }
}

kernel void merge(global const float* partials, global const float* sinks, global float* out, int width) {
    const int column = get_global_id(0), head = column / HEAD_SIZE;
    const size_t row = get_global_id(1);
    if (column >= width) return;
    partials += (row * (width / HEAD_SIZE) + head) * SPLITS * PARTIAL;
    float top = sinks ? sinks[head] : -INFINITY;
    for (int split = 0; split < SPLITS; ++split) top = fmax(top, partials[split * PARTIAL + PADDED]);
    float sum = 0, total = sinks ? exp(sinks[head] - top) : 0;
    for (int split = 0; split < SPLITS; ++split, partials += PARTIAL) {
        const float share = exp(partials[PADDED] - top);
        sum = fma(share, partials[column % HEAD_SIZE], sum);
        total = fma(share, partials[PADDED + 1], total);
    }
    out[row_at(row, width) + column] = sum / total;
}
