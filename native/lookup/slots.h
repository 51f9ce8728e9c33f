// An insert-only hash index over items that are numbered from 0 and stored elsewhere.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace forerun::lookup {

// Eight one-byte tags are compared at once, so an absent item usually costs one load and no mispredicted branch.
class Slots {
  public:
    static constexpr uint32_t kAbsent = 0xFFFFFFFF;

    // The item with this hash for which `matches(item)` holds, or kAbsent.
    template <class Matches>
    uint32_t find(uint64_t hash, Matches matches) const {
        const uint64_t wanted = tag(hash) * kLowBits;
        for (size_t g = home(hash);; g = next(g)) {
            const Group& group = groups_[g];
            const uint64_t difference = group.tags ^ wanted;
            // Marks every zero byte of the difference, now and then a filled neighbour too, never an empty slot.
            for (uint64_t hits = (difference - kLowBits) & ~difference & kHighBits; hits; hits &= hits - 1) {
                const uint32_t item = group.items[std::countr_zero(hits) / 8];
                if (matches(item)) return item;
            }
            if (~group.tags & kHighBits) return kAbsent;
        }
    }

    // Adds the next item. `hash_of(item)` gives the hashes of the earlier ones when the index has to grow.
    template <class HashOf>
    void append(uint64_t hash, HashOf hash_of) {
        if (size_ == groups_.size() * kItemsPerGroup) {
            groups_ = std::vector<Group>(groups_.size() * 2);
            for (uint32_t item = 0; item < size_; ++item) place(hash_of(item), item);
        }
        place(hash, size_++);
    }

    // Keeps the memory.
    void clear() {
        std::ranges::fill(groups_, Group{});
        size_ = 0;
    }

    // The most that one item costs, which is just after the index has doubled.
    static constexpr size_t kBytesPerItem = 16;

  private:
    static constexpr uint64_t kLowBits = 0x0101010101010101, kHighBits = kLowBits << 7;
    static constexpr size_t kItemsPerGroup = 5;  // on average, of 8

    struct Group {
        uint64_t tags = 0;  // a filled slot's byte has its high bit set
        uint32_t items[8] = {};
    };
    static_assert(kBytesPerItem == 2 * sizeof(Group) / kItemsPerGroup);

    static uint64_t tag(uint64_t hash) { return (hash >> 25 & 0x7F) | 0x80; }
    size_t home(uint64_t hash) const { return (hash >> 32) * groups_.size() >> 32; }
    size_t next(size_t group) const { return (group + 1) & (groups_.size() - 1); }

    void place(uint64_t hash, uint32_t item) {
        size_t g = home(hash);
        while (!(~groups_[g].tags & kHighBits)) g = next(g);
        const int slot = std::countr_zero(~groups_[g].tags & kHighBits) / 8;
        groups_[g].tags |= tag(hash) << (8 * slot);
        groups_[g].items[slot] = item;
    }

    std::vector<Group> groups_ = std::vector<Group>(1);  // a power of two
    uint32_t size_ = 0;
};

}  // namespace forerun::lookup
