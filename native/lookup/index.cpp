#include "index.h"

#include <algorithm>

namespace forerun::lookup {
namespace {

constexpr size_t kPreamble = 8;  // the number of buckets and the width of an id
constexpr size_t kPadding = 3;
constexpr size_t kKeysPerBucket = 2;

uint32_t width_of(uint32_t number) { return std::max<uint32_t>(1, (std::bit_width(number) + 7) / 8); }

void append_number(std::vector<uint8_t>& out, uint32_t number, uint32_t width) {
    for (uint32_t byte = 0; byte < width; ++byte) out.push_back(static_cast<uint8_t>(number >> 8 * byte));
}

void append_record(std::vector<uint8_t>& out, const Table::Entry& entry, std::vector<Follower>& followers,
                   uint32_t id_width) {
    std::ranges::sort(followers, {}, [&](Follower f) { return f.token == entry.leader.token ? 0 : f.token + 1; });
    const int length = entry.key.length();
    const uint32_t count_width = width_of(entry.total);
    append_number(out, (length - 1) | (count_width - 1) << 2, 1);
    for (int age = length - 1; age >= 0; --age) append_number(out, entry.key.at(age), id_width);
    append_number(out, followers.size(), count_width);
    append_number(out, entry.total, count_width);
    for (const Follower follower : followers) {
        append_number(out, follower.token, id_width);
        append_number(out, follower.count, count_width);
    }
}

}  // namespace

uint32_t Record::count_of(Token token) const {
    if (size == 0) return 0;
    if (const Follower leader = (*this)[0]; leader.token == token) return leader.count;
    size_t first = size > 1;
    for (size_t remaining = size - 1; remaining > 1;) {  // halves without a branch to mispredict
        const size_t half = remaining / 2;
        first += (*this)[first + half].token <= token ? half : 0;
        remaining -= half;
    }
    const Follower found = (*this)[first];
    return found.token == token ? found.count : 0;
}

Index::Index(std::span<const uint8_t> body) {
    if (body.size() < kPreamble) throw FileError("is damaged: it has no directory");
    buckets_ = load_number(body.data(), 4);
    id_width_ = load_number(body.data() + 4, 4);
    const uint64_t start = kPreamble + 4 * (uint64_t{buckets_} + 1);
    if (buckets_ == 0 || id_width_ < 1 || id_width_ > 4 || start + kPadding > body.size()) {
        throw FileError("is damaged: its directory does not fit its size");
    }
    directory_ = body.data() + kPreamble;
    records_ = body.subspan(start, body.size() - start - kPadding);
}

inline bool Index::take_record(std::span<const uint8_t>& rest, Key& key, Record& record) const {
    if (rest.empty()) return false;
    const uint32_t length = (rest[0] & 3) + 1, count_width = (rest[0] >> 2 & 3) + 1;
    const size_t sizes_at = 1 + length * id_width_, pairs_at = sizes_at + 2 * count_width;
    if (pairs_at > rest.size()) return false;
    const uint32_t size = load_number(&rest[sizes_at], count_width);
    const uint64_t end = pairs_at + uint64_t{size} * (id_width_ + count_width);
    if (size == 0 || end > rest.size()) return false;

    key = {};
    for (uint32_t i = 0; i < length; ++i) key = key.then(load_number(&rest[1 + i * id_width_], id_width_));
    record = {&rest[pairs_at], size, load_number(&rest[sizes_at + count_width], count_width), id_width_, count_width};
    rest = rest.subspan(end);
    return true;
}

Record Index::find(Key key) const {
    Key stored;
    Record record;
    for (auto rest = bucket(bucket_of(key)); take_record(rest, stored, record);) {
        if (stored == key) return record;
    }
    return {};
}

Table Index::unpack(uint32_t vocab_size, size_t max_bytes) const {
    Table table(max_bytes);
    Key key;
    Record record;
    for (auto rest = records_; !rest.empty(); table.trim()) {
        const int length = (rest[0] & 3) + 1;
        if (!take_record(rest, key, record)) throw FileError("is damaged: a record does not fit its size");
        for (int age = 0; age < length; ++age) check_stored_id(key.at(age), vocab_size);
        for (size_t i = record.size; i-- > 0;) {  // the leader goes in last, and so wins its ties again
            const Follower follower = record[i];
            check_stored_id(follower.token, vocab_size);
            if (follower.count == 0 || follower.count > kMaxCount) throw FileError("is damaged: a count is not valid");
            table.add(key, follower);
        }
    }
    return table;
}

std::vector<uint8_t> Index::pack(const Table& table) {
    const auto entries = table.entries();
    const uint32_t buckets = entries.size() / kKeysPerBucket + 1;
    const uint32_t id_width = width_of(std::max<uint32_t>(table.id_limit(), 1) - 1);

    // Within a bucket the oldest key comes first, since it is the likeliest to be asked for.
    std::vector<uint64_t> order(entries.size());  // bucket, entry
    for (size_t id = 0; id < entries.size(); ++id) order[id] = uint64_t{bucket_of(entries[id].key, buckets)} << 32 | id;
    std::ranges::sort(order);

    std::vector<uint8_t> out;
    append_number(out, buckets, 4);
    append_number(out, id_width, 4);
    const size_t start = kPreamble + 4 * (size_t{buckets} + 1);
    out.resize(start);
    std::vector<Follower> followers;
    auto next = order.begin();
    for (size_t number = 0; number < buckets; ++number) {
        for (; next != order.end() && *next >> 32 == number; ++next) {
            const Table::Entry& entry = entries[static_cast<uint32_t>(*next)];
            table.list_followers(entry, followers);
            append_record(out, entry, followers, id_width);
        }
        if (out.size() - start > UINT32_MAX) throw FileError("would be larger than the 4 GiB that an index can hold");
        const uint32_t end = out.size() - start;
        std::memcpy(&out[kPreamble + 4 * (number + 1)], &end, sizeof end);
    }
    append_number(out, 0, kPadding);
    return out;
}

}  // namespace forerun::lookup
