// The inner loops, as a table of functions for each instruction set. Every set gives the same bits.
// Kernels trust their arguments: sizes are checked in the operations that call them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

inline constexpr int kPanel = 16;       // output columns that are interleaved in a packed matrix
inline constexpr int kPageTokens = 64;  // tokens in a KV page

// Up to this many rows, a product streams the weights once and is bound by memory. Above, it is blocked for the caches.
inline constexpr int kStreamedRows = 16;
inline constexpr int kPanelStep = 4;  // a product may write sums for its panels rounded up to a multiple of this

constexpr int divide_up(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return divide_up(value, step) * step; }

// Some panels of a matrix times some rows of activations.
struct Product {
    const uint8_t* panels;  // [panel_count][blocks][block_bytes * kPanel]
    int panel_count;
    int blocks;
    const uint8_t* activations;  // [tiles][blocks][tile_rows][activation_bytes]
    int tiles;
    int tile_rows;
    bool streamed;
    float* sums;  // out: [panel_count][tiles * tile_rows][kPanel]
};

struct WeightKernels {
    int type;  // the number that GGUF gives it
    int block;
    size_t block_bytes;
    size_t activation_bytes;
    int streamed_tile_rows;  // the most rows of a tile, in a streamed product
    int blocked_tile_rows;   // the rows of every tile, in a blocked one

    // Interleaves `columns` (at most kPanel) consecutive rows of a GGUF tensor into a panel.
    void (*pack)(const uint8_t* rows, int columns, int blocks, uint8_t* panel);
    void (*read_column)(const uint8_t* panel, int column, int blocks, float* out);
    // Converts one row of activations, writing a block every `stride` bytes.
    void (*prepare)(const float* row, int blocks, uint8_t* out, size_t stride);
    void (*multiply)(const Product&);
};

// How a product's sums become rows: out = sums + bias + residual, or silu(gates) * sums. Unused parts are null.
struct Epilogue {
    const float* sums;
    const float* gates;
    size_t sums_stride;  // between panels, like every stride of floats counted in floats
    size_t gates_stride;
    const float* bias;
    const float* residual;
    size_t residual_stride;
    float* out;
    size_t out_stride;
    int rows;
    int columns;
};

// Several queries against one head's keys or values in one page.
struct PageVisit {
    const uint8_t* cells;
    const uint8_t* upcoming;  // the cells that will be visited next, to prefetch
    int head_size;
    int queries;
    const int* visible;  // [queries], ascending: how many tokens of the segment each query may see
    int offset;          // of the page in the segment; every query sees at least one of its tokens
    float* scores;       // [queries][kSegment]
    float* vectors;      // [queries][vector_stride]: the queries, or the sums of weighted values
    size_t vector_stride;
};

// Attention is summed over segments at fixed positions, so that threads can share a long sequence.
inline constexpr int kSegment = 4 * kPageTokens;

struct CacheKernels {
    const char* name;
    size_t (*page_bytes)(int head_size);  // of one head's keys, or of its values
    void (*store_key)(const float* key, int head_size, uint8_t* cells, int slot);
    void (*store_value)(const float* value, int head_size, uint8_t* cells, int slot);
    void (*load_key)(const uint8_t* cells, int slot, int head_size, float* key);
    void (*score)(const PageVisit&);
    void (*mix)(const PageVisit&);
};

// A segment's share of one query's attention is a Partial, followed by its sum of weighted values.
struct alignas(64) Partial {
    float largest_score;
    float total_weight;
};

struct KernelSet {
    const char* name;
    const WeightKernels* weights;
    int weight_count;
    const CacheKernels* caches;
    int cache_count;

    void (*finish)(const Epilogue&);
    void (*rms_norm)(const float* x, const float* weight, int size, float epsilon, float* out);
    // `turns` holds a cosine for each of the `size` rotated dimensions, then as many signed sines.
    void (*rope)(const float* x, int heads, int head_size, const float* turns, int size, bool interleaved, float* out);
    void (*add)(const float* left, const float* right, int size, float* out);
    void (*swiglu)(const float* gate, const float* up, int size, float* out);
    // Replaces scores by their weights. It may write up to the next multiple of 16.
    Partial (*softmax)(float* scores, int count);
    void (*merge)(const float* partials, size_t stride, int count, int head_size, float* out);

    // Loops that run at the machine's limits. The second returns how many 8-bit multiply-adds it did.
    void (*probe_reads)(const uint8_t* memory, size_t bytes);
    double (*probe_multiplies)(int rounds);
};

}  // namespace forerun
