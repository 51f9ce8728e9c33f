// The module forerun._lookup. Ids and sizes are checked here, so the code behind it can trust them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <utility>

#include "llama_cpp_file.h"
#include "tiers.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forerun::lookup {
namespace {

using Buffer = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = std::vector<int64_t>;

struct ArgumentError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

std::span<const uint8_t> view(const Buffer& buffer) { return {buffer.data(), buffer.size()}; }

nb::bytes to_bytes(const std::vector<uint8_t>& data) { return nb::bytes(data.data(), data.size()); }

uint32_t checked_vocab_size(int64_t size) {
    if (size < 0 || size > kMaxVocabulary)
        throw ArgumentError("a vocabulary cannot have " + std::to_string(size) + " tokens");
    return size;
}

std::vector<Token> checked_tokens(const Ids& ids, uint32_t vocab_size) {
    for (const int64_t id : ids) {
        if (id < 0 || id >= vocab_size) {
            throw ArgumentError("token id " + std::to_string(id) + " is outside the vocabulary of " +
                                std::to_string(vocab_size) + " tokens");
        }
    }
    return {ids.begin(), ids.end()};
}

// Room for one draft, on the stack.
class DraftBuffer {
  public:
    explicit DraftBuffer(int64_t limit) : size_(std::clamp<int64_t>(limit, 0, kLongestDraft)) {}
    std::span<Token> span() { return {tokens_.data(), size_}; }

  private:
    std::array<Token, kLongestDraft> tokens_;
    size_t size_;
};

// Tiers that hold on to the memory, usually a mapped file, in which their static tier lies.
struct OwningTiers {
    OwningTiers(int64_t vocab_size, Buffer index, Table& dynamic, bool keep_unsaved)
        : body(std::move(index)),
          tiers(checked_vocab_size(vocab_size), Index(view(body)), std::exchange(dynamic, Table(dynamic.max_bytes())),
                keep_unsaved) {
        if (tiers.dynamic().id_limit() > tiers.vocab_size()) {
            throw ArgumentError("the dynamic tier holds ids outside the vocabulary");
        }
    }

    Buffer body;
    Tiers tiers;
};

nb::object dynamic_evidence(const Tiers& tiers, Key window) {
    for (int length = window.length(); length >= 1; --length) {
        if (const Table::Entry* entry = tiers.dynamic().find(window.last(length))) {
            return nb::make_tuple(entry->leader.token, entry->leader.count, entry->total, length);
        }
    }
    return nb::none();
}

nb::object static_evidence(const Tiers& tiers, Key window) {
    const Record record = tiers.static_followers(window);
    if (record.size == 0) return nb::none();
    return nb::make_tuple(record[0].token, record[0].count, record.total);
}

void bind_table(nb::module_& module) {
    nb::class_<Table>(module, "Table")
        .def(nb::init<size_t>(), "max_bytes"_a)
        .def_static("unpack_index",
                    [](const Buffer& body, int64_t vocab_size, size_t max_bytes) {
                        return Index(view(body)).unpack(checked_vocab_size(vocab_size), max_bytes);
                    })
        .def_static("unpack_llama_cpp",
                    [](const Buffer& file, int64_t vocab_size, size_t max_bytes) {
                        return unpack_llama_cpp(view(file), checked_vocab_size(vocab_size), max_bytes);
                    })
        .def("pack_index", [](const Table& table) { return to_bytes(Index::pack(table)); })
        .def("pack_llama_cpp", [](const Table& table) { return to_bytes(pack_llama_cpp(table)); })
        .def("merge", &Table::merge)
        .def("id_limit", &Table::id_limit)
        .def("__len__", [](const Table& table) { return table.entries().size(); })
        .def_prop_ro("memory", &Table::bytes)
        .def_prop_ro("forgotten_keys", &Table::forgotten_keys);

    nb::class_<CorpusCounter>(module, "CorpusCounter")
        .def(nb::init<size_t>(), "max_bytes"_a)
        .def("extend",
             [](CorpusCounter& counter, const Ids& ids) { counter.extend(checked_tokens(ids, kMaxVocabulary)); })
        .def_prop_ro("table", &CorpusCounter::table);
}

void bind_tiers(nb::module_& module) {
    nb::class_<OwningTiers>(module, "Tiers")
        .def(nb::init<int64_t, Buffer, Table&, bool>())
        .def("take_unsaved", [](OwningTiers& owner) { return owner.tiers.take_unsaved(); })
        .def(
            "begin", [](OwningTiers& owner, size_t max_bytes) { return History(owner.tiers, max_bytes); },
            nb::keep_alive<0, 1>())
        .def_prop_ro("dynamic", [](const OwningTiers& owner) -> const Table& { return owner.tiers.dynamic(); });

    nb::class_<History>(module, "History")
        .def(
            "extend",
            [](History& history, const Ids& ids) { history.extend(checked_tokens(ids, history.tiers().vocab_size())); },
            "tokens"_a)
        .def(
            "draft",
            [](const History& history, int64_t limit) {
                DraftBuffer buffer(limit);
                nb::list tokens;
                for (const Token token : buffer.span().first(history.draft(buffer.span()))) tokens.append(token);
                return tokens;
            },
            "limit"_a)
        .def(
            "followers",
            [](const History& history, const Ids& draft) {
                const Tiers& tiers = history.tiers();
                Key window = history.window();
                for (const Token token : checked_tokens(draft, tiers.vocab_size())) window = window.then(token);
                return nb::make_tuple(dynamic_evidence(tiers, window), static_evidence(tiers, window));
            },
            "draft"_a)
        .def(
            "replay",
            [](History& history, const Ids& text, int64_t limit) {
                DraftBuffer buffer(limit);
                const Replay replay = history.replay(checked_tokens(text, history.tiers().vocab_size()), buffer.span());
                return nb::make_tuple(replay.drafted, replay.accepted, replay.seconds);
            },
            "text"_a, "limit"_a)
        .def("finish", &History::finish);
}

}  // namespace
}  // namespace forerun::lookup

NB_MODULE(_lookup, module) {
    using namespace forerun::lookup;
    const nb::module_ errors = nb::module_::import_("forerun.errors");
    nb::exception<FileError>(module, "FileError", errors.attr("ModelError"));
    nb::exception<ArgumentError>(module, "ArgumentError", errors.attr("InputError"));
    module.attr("LONGEST_DRAFT") = kLongestDraft;
    module.attr("MAX_VOCABULARY") = kMaxVocabulary;
    bind_table(module);
    bind_tiers(module);
}
