#include "llama_cpp_file.h"

#include <algorithm>
#include <cstring>

namespace forerun::lookup {
namespace {

struct Head {
    int32_t ids[kLongestKey];  // oldest first, then -1
    int32_t followers;
};
static_assert(sizeof(Head) == 20 && sizeof(Follower) == 8);

template <class Value>
Value load(std::span<const uint8_t> file, size_t offset) {
    Value value;
    std::memcpy(&value, &file[offset], sizeof value);
    return value;
}

template <class Value>
void append(std::vector<uint8_t>& out, const Value& value) {
    out.resize(out.size() + sizeof value);
    std::memcpy(&out[out.size() - sizeof value], &value, sizeof value);
}

// The format has no magic, so a first record that makes no sense is the only sign of some other kind of file.
[[noreturn]] void reject(size_t record_offset, const std::string& cause) {
    if (record_offset == 0) throw FileError("is not an n-gram cache of forerun or llama.cpp, or its start is damaged");
    throw FileError(cause + " (the record at byte " + std::to_string(record_offset) + ")");
}

}  // namespace

Table unpack_llama_cpp(std::span<const uint8_t> file, uint32_t vocab_size, size_t max_bytes) {
    Table table(max_bytes);
    for (size_t offset = 0; offset < file.size(); table.trim()) {
        if (file.size() - offset < sizeof(Head)) reject(offset, "is cut short");
        const Head head = load<Head>(file, offset);
        const int32_t* unused = std::ranges::find_if(head.ids, [](int32_t id) { return id < 0; });
        if (unused == head.ids || std::any_of(unused, std::end(head.ids), [](int32_t id) { return id != -1; })) {
            reject(offset, "is damaged: a key is not valid");
        }
        if (head.followers <= 0) reject(offset, "is damaged: a key has no followers");
        const uint64_t end = offset + sizeof(Head) + uint64_t{sizeof(Follower)} * head.followers;
        if (end > file.size()) reject(offset, "is cut short");

        Key key;
        for (const int32_t* id = head.ids; id != unused; ++id) {
            // An id that is far past the vocabulary, at the very start, is the magic of some other format.
            if (offset == 0 && static_cast<uint32_t>(*id) >= std::max(vocab_size, 1u << 28)) reject(offset, "");
            check_stored_id(*id, vocab_size);
            key = key.then(*id);
        }
        // Of repeated keys or followers llama.cpp keeps the first.
        const bool repeated = table.find(key) != nullptr;
        for (size_t at = offset + sizeof(Head); at < end; at += sizeof(Follower)) {
            const Follower follower = load<Follower>(file, at);
            if (follower.count == 0 || follower.count > kMaxCount)
                reject(offset, "is damaged: a count is not positive");
            if (follower.token > kMaxVocabulary) reject(offset, "is damaged: a token id is negative");
            check_stored_id(follower.token, vocab_size);
            if (!repeated && !table.contains(key, follower.token)) table.add(key, follower);
        }
        offset = end;
    }
    return table;
}

std::vector<uint8_t> pack_llama_cpp(const Table& table) {
    std::vector<uint8_t> out;
    std::vector<Follower> followers;
    for (const Table::Entry& entry : table.entries()) {
        table.list_followers(entry, followers);  // on loading, the last of equals leads, here as in llama.cpp
        Head head{{-1, -1, -1, -1}, static_cast<int32_t>(followers.size())};
        const int length = entry.key.length();
        for (int i = 0; i < length; ++i) head.ids[i] = entry.key.at(length - 1 - i);
        append(out, head);
        for (const Follower follower : followers) append(out, follower);
    }
    return out;
}

}  // namespace forerun::lookup
