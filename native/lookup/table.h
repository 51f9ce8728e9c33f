// Growing counts of which tokens followed which keys.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ngram.h"
#include "slots.h"

namespace forerun::lookup {

class Table {
  public:
    // Most keys have one follower, and most drafts need only the leader, so one read of 32 bytes settles them.
    struct alignas(32) Entry {
        Key key;
        // Saturates at 2^32 - 1. That is more than twice any count, so it never makes a follower look like a majority.
        uint32_t total;
        // The most frequent follower; among equals, the one that first appeared last.
        Follower leader;
        // The head of the list of all followers, or kAbsent while the leader is the only one.
        uint32_t newest;

        bool has_rivals() const { return newest != Slots::kAbsent; }
    };

    explicit Table(size_t max_bytes);

    // Entries, and pointers to them, hold until the table next changes. They are in order of first appearance.
    std::span<const Entry> entries() const { return entries_; }
    const Entry* find(Key key) const {
        const uint32_t id = id_of(key, key.hash());
        return id == Slots::kAbsent ? nullptr : &entries_[id];
    }
    bool contains(Key key, Token follower) const;

    // Calls `visit(follower)` for each follower, the newest first.
    template <class Visit>
    void for_followers(const Entry& entry, Visit visit) const {
        if (!entry.has_rivals()) return visit(entry.leader);
        for (uint32_t id = entry.newest; id != Slots::kAbsent; id = links_[id].older) visit(links_[id].follower);
    }
    // Replaces the content of `out` with the followers, the oldest first.
    void list_followers(const Entry& entry, std::vector<Follower>& out) const;

    // Adds a count of 1 to kMaxCount. Call `trim` after each token or whole key.
    void add(Key key, Follower follower);
    // Adds all counts of another table, and trims.
    void merge(const Table& other);
    // Past the memory cap, forgets the rarest keys until half the cap is free.
    void trim() {
        if (bytes() > max_bytes_) prune();
    }
    // Keeps the memory.
    void clear();

    size_t bytes() const { return entries_.size() * kEntryBytes + links_.size() * kLinkBytes; }
    size_t max_bytes() const { return max_bytes_; }
    uint64_t forgotten_keys() const { return forgotten_keys_; }
    // One more than the largest id in any key or follower.
    uint32_t id_limit() const;

  private:
    struct Link {
        Follower follower;
        uint32_t entry;
        uint32_t older;
    };
    static constexpr size_t kEntryBytes = sizeof(Entry) + Slots::kBytesPerItem;
    static constexpr size_t kLinkBytes = sizeof(Link) + Slots::kBytesPerItem;

    uint32_t id_of(Key key, uint64_t hash) const {
        return entry_slots_.find(hash, [&](uint32_t id) { return entries_[id].key == key; });
    }
    uint32_t link_of(uint32_t entry, Token token) const;
    void append_link(uint32_t entry, Follower follower);
    void add_to_entry(uint32_t id, Follower follower);
    void copy_entry(const Table& source, const Entry& entry, std::vector<Follower>& scratch);
    void prune();

    std::vector<Entry> entries_;
    std::vector<Link> links_;
    Slots entry_slots_, link_slots_;
    size_t max_bytes_;
    uint64_t forgotten_keys_ = 0;
};

}  // namespace forerun::lookup
