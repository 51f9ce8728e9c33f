// The device's limits, which `forerun bench` compares a model with. Each item writes one result, so that it must work.

// An item reads `count` vectors.
kernel void read_memory(global const floatN* data, int count, global floatN* out) {
    data += get_group_id(0) * get_local_size(0) * count + get_local_id(0);
    floatN sum = 0;
    for (int i = 0; i < count; ++i) sum += data[i * get_local_size(0)];
    out[get_global_id(0)] = sum;
}

// An item makes 8 × `count` multiply-adds of vectors.
kernel void multiply(global const floatN* data, int count, global floatN* out) {
    const floatN factor = data[get_global_id(0)];
    floatN sums[8];
    UNROLLED for (int chain = 0; chain < 8; ++chain) sums[chain] = chain;
    for (int i = 0; i < count; ++i) {
        UNROLLED for (int chain = 0; chain < 8; ++chain) sums[chain] = fma(sums[chain], factor, (floatN)1);
    }
    out[get_global_id(0)] = sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
}
