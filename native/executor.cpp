#include "executor.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace forerun {
namespace {

int within(int value, int most, const char* otherwise) {
    require(value > 0 && value <= most, otherwise);
    return value;
}

Mapping pool_of(int count, size_t bytes) {
    if (bytes > (size_t{1} << 60) / within(count, kLargestSize, "a pool's size is out of range"))
        throw std::bad_alloc();
    return Mapping(count * bytes);
}

}  // namespace

Executor::Executor(std::string_view kernel_set_name, int threads, int max_rows, int spin_microseconds)
    : step_{kernel_set(kernel_set_name), ThreadPool(within(threads, 1024, "threads must be from 1 to 1024"),
                                                    std::chrono::microseconds(spin_microseconds))},
      max_rows_(within(max_rows, 65536, "a step must hold from 1 to 65536 tokens")) {}

int Executor::add_buffer(int width) {
    // An odd number of cache lines apart, rows do not compete for the same cache sets.
    const size_t stride = (divide_up(within(width, kLargestSize, "width out of range"), 16) | 1) * 16;
    buffers_.push_back(
        {width, stride, reinterpret_cast<float*>(activations_.allocate(max_rows_ * stride * sizeof(float)))});
    return static_cast<int>(buffers_.size()) - 1;
}

int Executor::add_constant(std::span<const float> values) {
    require(!values.empty() && values.size() <= kLargestSize, "width out of range");
    float* row = reinterpret_cast<float*>(activations_.allocate(values.size_bytes()));
    std::ranges::copy(values, row);
    buffers_.push_back({static_cast<int>(values.size()), 0, row});
    return static_cast<int>(buffers_.size()) - 1;
}

int Executor::add_matrix(int type, int outputs, int inputs, std::span<const uint8_t> source, bool repack) {
    matrices_.emplace_back(step_, type, outputs, inputs, source, repack ? &weights_ : nullptr);
    return static_cast<int>(matrices_.size()) - 1;
}

void Executor::append(std::string name, Operation operation, bool needs_all_rows) {
    require(!needs_all_rows || !logits_, "this operation cannot follow the selection of outputs");
    program_.push_back({std::move(name), std::move(operation)});
}

int Executor::append_store(int key, int value, int head_size, std::string_view key_type, std::string_view value_type,
                           bool kept) {
    require(page_count_ == 0, "the pools are already allocated");
    const int heads = buffer(key).width / within(head_size, kLargestSize, "attention's heads do not fit");
    const Layer added{&cache_kernels(key_type), &cache_kernels(value_type), heads, head_size,
                      kept ? step_.page_bytes : 0};
    append("attention", store_cells(buffer(key), buffer(value), added), true);
    step_.page_bytes = std::max(step_.page_bytes, added.offset + heads * added.head_bytes());
    layers_.push_back(added);
    return static_cast<int>(layers_.size()) - 1;
}

const Layer& Executor::layer(int id) const {
    require(id >= 0 && id < std::ssize(layers_), "no such layer");
    return layers_[id];
}

void Executor::append_recurrent(std::string name, const std::function<Operation(size_t&)>& make) {
    require(page_count_ == 0, "the pools are already allocated");
    append(std::move(name), make(step_.state_bytes), true);
}

int Executor::select_outputs(const std::vector<int>& ids, int vocab_size) {
    std::vector<Buffer*> buffers;
    for (const int id : ids) buffers.push_back(&buffer(id));
    within(vocab_size, kLargestSize, "vocabulary size out of range");
    append("select outputs", forerun::select_outputs(std::move(buffers)), true);
    logits_ = &buffers_.emplace_back(Buffer{vocab_size, static_cast<size_t>(vocab_size), nullptr});
    return static_cast<int>(buffers_.size()) - 1;
}

void Executor::append_hidden(int id) {
    require(logits_ && !hidden_ && &buffer(id) != logits_,
            "the hidden state lies between the selection and the logits");
    hidden_ = &buffer(id);
    append("select outputs", [this](Step& step) {
        if (!step.batch->hidden) return;
        for (size_t row = 0; row < step.batch->outputs.size(); ++row)
            std::copy_n(hidden_->row(static_cast<int>(row)), hidden_->width, logits_->data + row * hidden_->width);
        step.rows = 0;
    });
}

void Executor::allocate(int pages, int slots) {
    const std::lock_guard lock(running_);
    require(page_count_ == 0, "the pools are already allocated");
    step_.kv_pool = pool_of(pages, step_.page_bytes);
    step_.state_pool = pool_of(slots, step_.state_bytes);
    page_count_ = pages;
    slot_count_ = slots;
}

const CacheKernels& Executor::cache_kernels(std::string_view name) const {
    std::string known;
    for (const CacheKernels& cache : std::span(step_.kernels.caches, step_.kernels.cache_count)) {
        if (name == cache.name) return cache;
        known.append(known.empty() ? "" : ", ").append(cache.name);
    }
    throw std::invalid_argument("unknown cache type '" + std::string(name) + "'; known: " + known);
}

void Executor::check(const Span& span) const {
    require(span.rows > 0 && span.start >= 0 && span.start <= kLargestSize, "a span's start is out of range");
    require(span.lag >= 0 && span.lag <= span.start, "a span's positions are out of range");
    require(span.places.empty() || std::ssize(span.places) == span.rows, "a span's positions do not fit its rows");
    for (const Place& place : span.places) require(std::ranges::min(place) >= 0, "a span's positions are out of range");
    require(span.source >= 0 && span.source <= span.start && span.sight <= kLargestSize,
            "a span's reach is out of range");
    require(std::ssize(span.pages) >= divide_up(std::max(span.start + span.rows, span.sight), kPageTokens),
            "a span has too few pages");
    for (const int page : span.pages) require(page >= 0 && page < page_count_, "a page is outside the pool");
    require(span.slot >= 0 && span.slot < slot_count_, "a state is outside the pool");
    require(span.replay >= 0 && span.replay <= std::min(span.start, kLoggedRows), "a span replays too many rows");
}

void Executor::check(const Batch& batch, size_t logits) const {
    require(logits_, "the program is not complete");
    require(!batch.tokens.empty() && std::ssize(batch.tokens) <= max_rows_, "a step has no rows, or too many");
    int64_t rows = 0;
    for (const Span& span : batch.spans) {
        rows += within(span.rows, max_rows_, "a span has no rows, or too many");
        check(span);
    }
    require(rows == std::ssize(batch.tokens), "the spans do not add up to the tokens");
    for (int previous = -1; const int row : batch.outputs) {
        require(row > std::exchange(previous, row) && row < rows, "output rows are out of range or order");
    }
    require(!batch.hidden || hidden_, "the program has no hidden state");
    require(logits == batch.outputs.size() * (batch.hidden ? hidden_ : logits_)->width,
            "the logits have the wrong size");
}

void Executor::run(const Batch& batch, std::span<float> logits) {
    const std::lock_guard lock(running_);
    check(batch, logits.size());
    logits_->data = logits.data();
    step_.batch = &batch;
    step_.rows = static_cast<int>(batch.tokens.size());
    step_.spans = batch.spans;
    const size_t given = std::ranges::count_if(batch.tokens, [](int token) { return token < 0; });
    step_.given_width = given ? batch.embeddings.size() / given : 0;
    auto before = std::chrono::steady_clock::now();
    for (Entry& entry : program_) {
        if (step_.rows == 0) break;  // no row wants logits, and every key and value is stored
        entry.operation(step_);
        const auto now = std::chrono::steady_clock::now();
        entry.seconds += std::chrono::duration<double>(now - std::exchange(before, now)).count();
    }
}

void Executor::write_cells(const std::vector<int>& pages, int start, std::span<const float> rows) {
    const std::lock_guard lock(running_);
    size_t width = 0;
    for (const Layer& layer : layers_) width += size_t{2} * layer.heads * layer.head_size;
    require(width && rows.size() % width == 0 && rows.size() / width <= kLargestSize, "the cells have the wrong size");
    const Span span{start, static_cast<int>(rows.size() / width), pages};
    check(span);
    step_.spans = {&span, 1};
    float* next = const_cast<float*>(rows.data());
    for (const Layer& layer : layers_) {
        const int size = layer.heads * layer.head_size;
        const Buffer key{size, width, next}, value{size, width, next + size};
        store_cells(key, value, layer)(step_);
        next += 2 * size;
    }
}

void Executor::use_threads(int count) {
    const std::lock_guard lock(running_);
    step_.pool.use(within(count, step_.pool.size(), "the executor has fewer threads"));
}

std::span<uint8_t> Executor::page(int index) {
    require(index >= 0 && index < page_count_, "a page is outside the pool");
    return {step_.kv_pool.data() + index * step_.page_bytes, step_.page_bytes};
}

std::span<uint8_t> Executor::state(int slot) {
    require(slot >= 0 && slot < slot_count_, "a state is outside the pool");
    return {step_.state_pool.data() + slot * step_.state_bytes, step_.state_bytes};
}

void Executor::move_cells(int id, const Rotation& rotation, const std::vector<int>& pages, int source, int target,
                          const std::vector<int>& deltas) {
    const std::lock_guard lock(running_);
    require(pages.size() <= kLargestSize, "too many pages");
    for (const int index : pages) page(index);
    forerun::move_cells(step_, layer(id), rotation, pages, source, target, deltas);
}

void Executor::copy_page(int source, int target) { copy(page(source), page(target)); }

void Executor::copy_state(int source, int target) { copy(state(source), state(target)); }

void Executor::copy(std::span<const uint8_t> from, std::span<uint8_t> to) {
    const std::lock_guard lock(running_);
    require(from.empty() || from.data() != to.data(), "cannot copy a page or a state to itself");
    const size_t parts = step_.pool.size();
    step_.pool.run(step_.pool.size(), [&](int part, int) {
        const size_t begin = from.size() * part / parts, end = from.size() * (part + 1) / parts;
        std::copy(from.begin() + begin, from.begin() + end, to.begin() + begin);
    });
}

std::map<std::string, double> Executor::take_profile() {
    const std::lock_guard lock(running_);
    std::map<std::string, double> profile;
    for (Entry& entry : program_) profile[entry.name] += std::exchange(entry.seconds, 0);
    return profile;
}

MachineLimits Executor::measure_limits() {
    const std::lock_guard lock(running_);
    return forerun::measure_limits(step_.kernels, step_.pool);
}

}  // namespace forerun
