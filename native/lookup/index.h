// The body of forerun's cache files: a hash table that is queried where it lies. docs/lookup.md gives the layout.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "ngram.h"
#include "table.h"

namespace forerun::lookup {

// Reads a number of 1 to 4 bytes. The body ends in padding, so that four bytes can always be loaded.
inline uint32_t load_number(const uint8_t* at, uint32_t width) {
    uint32_t word;
    std::memcpy(&word, at, sizeof word);
    return word & UINT32_MAX >> (32 - 8 * width);
}

// One key's followers: the leader, then the others by rising id. A damaged record holds any numbers at all, but it
// always lies within the body.
struct Record {
    const uint8_t* pairs = nullptr;
    uint32_t size = 0;  // 0 for an absent key
    uint32_t total = 0;
    uint32_t id_width = 0, count_width = 0;

    Follower operator[](size_t i) const {
        const uint8_t* pair = pairs + i * (id_width + count_width);
        return {load_number(pair, id_width), load_number(pair + id_width, count_width)};
    }
    // 0 for a token that is not a follower.
    uint32_t count_of(Token token) const;
};

class Index {
  public:
    // Checks only the sizes, whatever the length of the body, which must outlive the index.
    explicit Index(std::span<const uint8_t> body);

    // A query waits for two reads, the directory and then the bucket. These start them early.
    void prefetch_directory(Key key) const { __builtin_prefetch(directory_ + 4 * bucket_of(key)); }
    void prefetch_bucket(Key key) const { __builtin_prefetch(bucket(bucket_of(key)).data()); }

    Record find(Key key) const;

    // Reads and checks every record.
    Table unpack(uint32_t vocab_size, size_t max_bytes) const;
    static std::vector<uint8_t> pack(const Table& table);

  private:
    static size_t bucket_of(Key key, uint32_t buckets) { return (key.hash() >> 32) * buckets >> 32; }
    size_t bucket_of(Key key) const { return bucket_of(key, buckets_); }

    std::span<const uint8_t> bucket(size_t number) const {
        const size_t begin = load_number(directory_ + 4 * number, 4), end = load_number(directory_ + 4 * number + 4, 4);
        return begin <= end && end <= records_.size() ? records_.subspan(begin, end - begin) : records_.first(0);
    }
    // Takes the first record off `rest`, or returns false if no whole record is there.
    bool take_record(std::span<const uint8_t>& rest, Key& key, Record& record) const;

    uint32_t buckets_, id_width_;
    const uint8_t* directory_;
    std::span<const uint8_t> records_;
};

}  // namespace forerun::lookup
