#include "table.h"

#include <algorithm>
#include <array>
#include <utility>

namespace forerun::lookup {
namespace {

// Keeps the numbers of entries and links within 32 bits, whatever cap is asked for.
constexpr size_t kLargestCap = size_t{32} << 30;

uint32_t add_up_to(uint32_t limit, uint32_t a, uint32_t b) { return std::min<uint64_t>(limit, uint64_t{a} + b); }

uint64_t link_hash(uint32_t entry, Token token) { return Key{uint64_t{entry} << 32 | token, 0}.hash(); }

}  // namespace

Table::Table(size_t max_bytes) : max_bytes_(std::min(max_bytes, kLargestCap)) {}

bool Table::contains(Key key, Token follower) const {
    const uint32_t id = id_of(key, key.hash());
    if (id == Slots::kAbsent) return false;
    return entries_[id].leader.token == follower || link_of(id, follower) != Slots::kAbsent;
}

void Table::list_followers(const Entry& entry, std::vector<Follower>& out) const {
    out.clear();
    for_followers(entry, [&](Follower follower) { out.push_back(follower); });
    std::ranges::reverse(out);
}

void Table::add(Key key, Follower follower) {
    const uint64_t hash = key.hash();
    if (const uint32_t id = id_of(key, hash); id != Slots::kAbsent) return add_to_entry(id, follower);
    entries_.push_back({key, follower.count, follower, Slots::kAbsent});
    try {
        entry_slots_.append(hash, [&](uint32_t id) { return entries_[id].key.hash(); });
    } catch (...) {  // out of memory: the entries and their slots must keep the same numbers
        entries_.pop_back();
        throw;
    }
}

void Table::add_to_entry(uint32_t id, Follower follower) {
    Entry& entry = entries_[id];
    if (!entry.has_rivals() && entry.leader.token == follower.token) {
        entry.total = entry.leader.count = add_up_to(kMaxCount, entry.leader.count, follower.count);
        return;
    }
    if (!entry.has_rivals()) append_link(id, entry.leader);

    const uint32_t link = link_of(id, follower.token);
    if (link == Slots::kAbsent) {
        append_link(id, follower);
        entry.total = add_up_to(UINT32_MAX, entry.total, follower.count);
        if (follower.count >= entry.leader.count) entry.leader = follower;
        return;
    }
    Follower& known = links_[link].follower;
    const uint32_t gain = std::min(follower.count, kMaxCount - known.count);
    known.count += gain;
    entry.total = add_up_to(UINT32_MAX, entry.total, gain);
    const bool wins_tie = known.count == entry.leader.count && link > link_of(id, entry.leader.token);
    if (known.count > entry.leader.count || wins_tie) entry.leader = known;
}

uint32_t Table::link_of(uint32_t entry, Token token) const {
    return link_slots_.find(link_hash(entry, token), [&](uint32_t id) {
        return links_[id].entry == entry && links_[id].follower.token == token;
    });
}

void Table::append_link(uint32_t entry, Follower follower) {
    links_.push_back({follower, entry, entries_[entry].newest});
    try {
        link_slots_.append(link_hash(entry, follower.token),
                           [&](uint32_t id) { return link_hash(links_[id].entry, links_[id].follower.token); });
    } catch (...) {
        links_.pop_back();
        throw;
    }
    entries_[entry].newest = links_.size() - 1;
}

void Table::copy_entry(const Table& source, const Entry& entry, std::vector<Follower>& scratch) {
    source.list_followers(entry, scratch);
    for (const Follower follower : scratch) add(entry.key, follower);
}

void Table::merge(const Table& other) {
    if (&other == this) return merge(Table(other));
    forgotten_keys_ += other.forgotten_keys_;
    std::vector<Follower> scratch;
    for (const Entry& entry : other.entries_) {
        copy_entry(other, entry, scratch);
        trim();
    }
}

// Keys are ranked by the power of two of their total, and within a rank the oldest go first. Whole keys go, never
// single followers, so the shares of what remains are still true.
void Table::prune() {
    std::vector<uint32_t> links_of_entry(entries_.size());
    for (const Link& link : links_) ++links_of_entry[link.entry];
    const auto rank = [&](size_t id) { return std::bit_width(entries_[id].total); };
    const auto cost = [&](size_t id) { return kEntryBytes + links_of_entry[id] * kLinkBytes; };

    std::array<size_t, 33> to_free{};  // by rank
    for (size_t id = 0; id < entries_.size(); ++id) to_free[rank(id)] += cost(id);
    size_t excess = bytes() - max_bytes_ / 2;
    for (size_t& share : to_free) {
        share = std::min(share, excess);
        excess -= share;
    }

    Table kept(max_bytes_);
    std::vector<Follower> scratch;
    for (size_t id = 0; id < entries_.size(); ++id) {
        if (size_t& remaining = to_free[rank(id)]) {
            remaining -= std::min(remaining, cost(id));
        } else {
            kept.copy_entry(*this, entries_[id], scratch);
        }
    }
    kept.forgotten_keys_ = forgotten_keys_ + entries_.size() - kept.entries_.size();
    *this = std::move(kept);
}

void Table::clear() {
    entries_.clear();
    links_.clear();
    entry_slots_.clear();
    link_slots_.clear();
    forgotten_keys_ = 0;
}

uint32_t Table::id_limit() const {
    uint32_t limit = 0;
    for (const Entry& entry : entries_) {
        // An unused place wraps around to 0.
        for (int age = 0; age < kLongestKey; ++age) limit = std::max(limit, entry.key.at(age) + 1);
        limit = std::max(limit, entry.leader.token + 1);
    }
    for (const Link& link : links_) limit = std::max(limit, link.follower.token + 1);
    return limit;
}

}  // namespace forerun::lookup
