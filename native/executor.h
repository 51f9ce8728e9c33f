// Holds a program's weights, buffers, KV pages and recurrent states, and runs one step in one call.
//
// This is the native core's boundary: whatever it is given, it either throws or stays within its memory.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "machine.h"
#include "operations/operations.h"

namespace forerun {

class Executor {
  public:
    Executor(std::string_view kernel_set_name, int threads, int max_rows, int spin_microseconds = 500);

    // Building. Buffers and matrices are named by number, and live as long as the executor.
    int add_buffer(int width);
    int add_constant(std::span<const float> values);  // a buffer with these in every row
    int add_matrix(int type, int outputs, int inputs, std::span<const uint8_t> source, bool repack);
    Buffer& buffer(int id) { return buffers_.at(id); }
    const Matrix& matrix(int id) const { return matrices_.at(id); }
    // An operation that needs the batch's tokens must say so: it cannot follow `select_outputs`.
    void append(std::string name, Operation operation, bool needs_all_rows = false);
    // Stores keys and values in a new layer of the pages, and returns its number. Layers whose cells are not `kept`
    // for later steps all take the same bytes.
    int append_store(int key, int value, int head_size, std::string_view key_type, std::string_view value_type,
                     bool kept = true);
    const Layer& layer(int id) const;
    // `make` is given the size of a recurrent state so far, and adds its own.
    void append_recurrent(std::string name, const std::function<Operation(size_t&)>& make);
    // Returns the buffer of the logits, which is the caller's array during a run.
    int select_outputs(const std::vector<int>& buffers, int vocab_size);
    // A batch that wants the hidden state ends here, with this buffer's rows in place of the logits.
    void append_hidden(int id);
    size_t page_bytes() const { return step_.page_bytes; }
    size_t state_bytes() const { return step_.state_bytes; }
    void allocate(int pages, int slots);

    // Running.
    void run(const Batch& batch, std::span<float> logits);
    // Stores rows that hold the key and then the value of each layer in turn.
    void write_cells(const std::vector<int>& pages, int start, std::span<const float> rows);
    void use_threads(int count);  // of those that it was made with
    void copy_page(int source, int target);
    void copy_state(int source, int target);
    std::span<uint8_t> page(int index);
    std::span<uint8_t> state(int slot);
    void move_cells(int layer, const Rotation& rotation, const std::vector<int>& pages, int source, int target,
                    const std::vector<int>& deltas);
    std::map<std::string, double> take_profile();  // seconds by operation name, since the last call
    MachineLimits measure_limits();

  private:
    struct Entry {
        std::string name;
        Operation operation;
        double seconds = 0;
    };

    void check(const Span& span) const;
    void check(const Batch& batch, size_t logits) const;
    void copy(std::span<const uint8_t> from, std::span<uint8_t> to);
    const CacheKernels& cache_kernels(std::string_view name) const;

    std::mutex running_;
    Step step_;
    int max_rows_, page_count_ = 0, slot_count_ = 0;
    Arena weights_, activations_;
    std::deque<Buffer> buffers_;  // a deque, because operations refer to the elements
    std::deque<Matrix> matrices_;
    std::vector<Entry> program_;
    std::vector<Layer> layers_;
    Buffer *logits_ = nullptr, *hidden_ = nullptr;
};

}  // namespace forerun
