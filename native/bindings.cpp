// The module forerun._native. Its signatures are in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "executor.h"
#include "top_k.h"

namespace nb = nanobind;
using namespace forerun;

namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float>;

// Releases the GIL. Python ends a daemon thread that wants it back during exit by unwinding its stack, which aborts the
// process if it starts in a destructor. Such a thread sleeps here instead.
class Unlocked {
  public:
    ~Unlocked() {
        try {
            PyEval_RestoreThread(state_);
        } catch (...) {
            while (true) std::this_thread::sleep_for(std::chrono::hours(1));
        }
    }

  private:
    PyThreadState* state_ = PyEval_SaveThread();
};

template <class T>
std::span<T> span(const Array<T>& array) {
    return {array.data(), array.size()};
}

Floats copy(const Vector& vector) { return {vector.data(), vector.data() + vector.size()}; }

using ProjectionIds = std::tuple<int, int, std::optional<Vector>, std::optional<int>, std::optional<int>>;

void append_matmul(Executor& e, std::string name, int x, std::optional<std::pair<Vector, float>> norm,
                   const std::vector<ProjectionIds>& ids) {
    std::vector<Projection> projections;
    for (const auto& [matrix, out, bias, residual, gate] : ids) {
        projections.push_back({&e.matrix(matrix), &e.buffer(out), bias ? copy(*bias) : Floats{},
                               residual ? &e.buffer(*residual) : nullptr, gate ? &e.matrix(*gate) : nullptr});
    }
    auto owned_norm = norm ? std::optional(Norm{copy(norm->first), norm->second}) : std::nullopt;
    e.append(std::move(name), matmul(e.buffer(x), std::move(owned_norm), std::move(projections)));
}

void run(Executor& e, std::vector<int> tokens, const Vector& embeddings,
         std::vector<std::tuple<int, int, std::vector<int>, int>> spans, std::vector<int> outputs,
         const Array<float>& logits) {
    Batch batch{std::move(tokens), span(embeddings), {}, std::move(outputs)};
    for (auto& [start, rows, pages, lag] : spans) batch.spans.push_back({start, rows, std::move(pages), lag});
    const Unlocked unlocked;
    e.run(batch, span(logits));
}

}  // namespace

NB_MODULE(_native, m) {
    nb::set_leak_warnings(false);  // a daemon thread may hold a model at exit
    m.attr("PAGE_TOKENS") = kPageTokens;
    m.def("kernel_sets", [] {
        std::vector<std::string> names;
        for (const KernelSet* set : usable_kernel_sets()) names.emplace_back(set->name);
        return names;
    });
    m.def("weight_types", [] {
        const KernelSet& set = kernel_set("portable");
        std::vector<int> types;
        for (const WeightKernels& kernels : std::span(set.weights, set.weight_count)) types.push_back(kernels.type);
        return types;
    });
    m.def("top_k", [](const Vector& values, size_t k) {
        require(values.size() <= kLargestSize, "too many values");
        return top_k(span(values), k);
    });

    nb::class_<Executor>(m, "Executor")
        .def(nb::init<std::string_view, int, int, int>())
        .def("buffer", &Executor::add_buffer)
        .def("packed_matrix",
             [](Executor& e, int type, int outputs, int inputs, const Array<const uint8_t>& data) {
                 const Unlocked unlocked;
                 return e.add_matrix(type, outputs, inputs, span(data), true);
             })
        .def(
            "mapped_matrix",
            [](Executor& e, int type, int outputs, int inputs, const Array<const uint8_t>& data) {
                return e.add_matrix(type, outputs, inputs, span(data), false);
            },
            nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert(), nb::keep_alive<1, 5>())
        .def("embed",
             [](Executor& e, int table, int out) { e.append("embed", embed(e.matrix(table), e.buffer(out)), true); })
        .def("rms_norm",
             [](Executor& e, int x, const Vector& weight, float epsilon, int out) {
                 e.append("norm", rms_norm(e.buffer(x), {copy(weight), epsilon}, e.buffer(out)));
             })
        .def("matmul", append_matmul, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
        .def("rope_turns",
             [](Executor& e, const Vector& frequencies, float scale, bool interleaved, int out) {
                 e.append("rope", rope_turns({copy(frequencies), scale, interleaved}, e.buffer(out)), true);
             })
        .def("rope",
             [](Executor& e, int x, int turns, int head_size, bool interleaved, int out) {
                 e.append("rope", rope(e.buffer(x), e.buffer(turns), head_size, interleaved, e.buffer(out)));
             })
        .def("attention", &Executor::append_attention)
        .def("add", [](Executor& e, int left, int right,
                       int out) { e.append("add", add(e.buffer(left), e.buffer(right), e.buffer(out))); })
        .def("swiglu", [](Executor& e, int gate, int up,
                          int out) { e.append("swiglu", swiglu(e.buffer(gate), e.buffer(up), e.buffer(out))); })
        .def("select_outputs", &Executor::select_outputs)
        .def_prop_ro("page_bytes", &Executor::page_bytes)
        .def("allocate_pages", &Executor::allocate_pages)
        .def("run", run, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert())
        .def("copy_page", &Executor::copy_page, nb::call_guard<Unlocked>())
        .def("use_threads", &Executor::use_threads)
        .def(
            "page",
            [](Executor& e, int index) {
                const std::span<uint8_t> bytes = e.page(index);
                return nb::ndarray<nb::numpy, uint8_t>(bytes.data(), {bytes.size()});
            },
            nb::rv_policy::reference_internal)
        .def("move_cells",
             [](Executor& e, int layer, const Vector& frequencies, bool interleaved, const std::vector<int>& pages,
                int source, int target, const std::vector<int>& deltas) {
                 const Rotation rotation{copy(frequencies), 1, interleaved};
                 const Unlocked unlocked;
                 e.move_cells(layer, rotation, pages, source, target, deltas);
             })
        .def("take_profile", &Executor::take_profile)
        .def(
            "measure_limits",
            [](Executor& e) {
                const MachineLimits limits = e.measure_limits();
                return std::pair(limits.read_bytes_per_second, limits.multiply_adds_per_second);
            },
            nb::call_guard<Unlocked>());
}
