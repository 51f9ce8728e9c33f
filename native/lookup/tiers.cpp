#include "tiers.h"

#include <chrono>
#include <optional>
#include <utility>

namespace forerun::lookup {
namespace {

struct Threshold {
    uint32_t total, percent;

    bool reached(uint32_t count, uint32_t key_total) const {
        return (key_total >= total) & (uint64_t{100} * count >= uint64_t{percent} * key_total);
    }
};

// By key length, from 1.
constexpr Threshold kContext[kLongestKey] = {{2, 66}, {2, 50}, {1, 50}, {1, 50}};
constexpr Threshold kDynamic[kLongestKey] = {{4, 75}, {3, 66}, {2, 66}, {2, 66}};
constexpr Threshold kStatic = {2, 50};

// The static followers of one window, looked up only if the rule comes to need them.
class StaticFollowers {
  public:
    StaticFollowers(const Tiers& tiers, Key window) : tiers_(tiers), window_(window) {}

    const Record& get() {
        if (!record_) record_ = tiers_.static_followers(window_);
        return *record_;
    }

  private:
    const Tiers& tiers_;
    Key window_;
    std::optional<Record> record_;
};

// The follower with the largest count x weight. Doubles, because the product can pass 64 bits.
Follower heaviest(const Table& table, const Table::Entry& entry, const Record& corpus) {
    const auto weight = [&](Token token) { return std::max(1.0, 100.0 * corpus.count_of(token)); };
    const double top_weight = 100.0 * corpus[0].count;
    const double leader_score = entry.leader.count * weight(entry.leader.token);
    if (leader_score > (entry.total - entry.leader.count) * top_weight) return entry.leader;

    Follower best = entry.leader;
    double best_score = 0;
    table.for_followers(entry, [&](Follower follower) {
        const bool leads = follower.token == entry.leader.token;
        if (!leads && follower.count * top_weight < leader_score) return;  // spares the search for its weight
        const double score = leads ? leader_score : follower.count * weight(follower.token);
        if (score > best_score) best = follower, best_score = score;
    });
    return best;
}

// The token that one key proposes, or kNoToken. If the leader misses the threshold, so does every other follower.
inline Token proposal(const Table& table, Key key, Threshold threshold, StaticFollowers& corpus) {
    const Table::Entry* entry = table.find(key);
    if (!entry || !threshold.reached(entry->leader.count, entry->total)) return kNoToken;
    if (!entry->has_rivals() || corpus.get().size == 0) return entry->leader.token;
    const Follower candidate = heaviest(table, *entry, corpus.get());
    return threshold.reached(candidate.count, entry->total) ? candidate.token : kNoToken;
}

}  // namespace

Tiers::Tiers(uint32_t vocab_size, Index corpus, Table dynamic, bool keep_unsaved)
    : vocab_size_(vocab_size), corpus_(corpus), dynamic_(std::move(dynamic)) {
    if (keep_unsaved) unsaved_.emplace(dynamic_.max_bytes());
    rebuild_filter();
}

Record Tiers::static_followers(Key window) const {
    if (window.at(kStaticKey - 1) == kNoToken) return {};
    const Record record = corpus_.find(window.last(kStaticKey));
    if (record.size == 0) return {};
    // Nothing has checked a mapped record before, and no damage may reach the model or a caller's division.
    const Follower leader = record[0];
    return leader.token < vocab_size_ && leader.count > 0 && leader.count <= record.total ? record : Record{};
}

void Tiers::learn(const Table& context) {
    if (unsaved_) unsaved_->merge(context);
    const uint64_t forgotten = dynamic_.forgotten_keys();
    dynamic_.merge(context);
    if (dynamic_.forgotten_keys() != forgotten) return rebuild_filter();
    for (const Table::Entry& entry : context.entries()) mark_if_decisive(*dynamic_.find(entry.key));
}

Table Tiers::take_unsaved() {
    Table empty(dynamic_.max_bytes());
    return unsaved_ ? std::exchange(*unsaved_, std::move(empty)) : std::move(empty);
}

void Tiers::mark_if_decisive(const Table::Entry& entry) {
    if (kDynamic[entry.key.length() - 1].reached(entry.leader.count, entry.total)) {
        decisive_[entry.key.hash() >> (64 - kFilterBits)] = true;
    }
}

void Tiers::rebuild_filter() {
    decisive_.reset();
    for (const Table::Entry& entry : dynamic_.entries()) mark_if_decisive(entry);
}

void History::extend(std::span<const Token> tokens) {
    for (const Token token : tokens) {
#pragma GCC unroll 4  // each length gets its own constants and branch history
        for (int length = 1; length <= kLongestKey; ++length) {
            if (window_.at(length - 1) != kNoToken) context_.add(window_.last(length), {token, 1});
        }
        context_.trim();
        window_ = window_.then(token);
    }
}

Token History::predict(Key window) const {
    StaticFollowers corpus(tiers_, window);
    tiers_.corpus().prefetch_directory(window.last(kStaticKey));
#pragma GCC unroll 4
    for (int length = kLongestKey; length >= 1; --length) {
        if (window.at(length - 1) == kNoToken) continue;
        const Token token = proposal(context_, window.last(length), kContext[length - 1], corpus);
        if (token != kNoToken) return token;
    }
    tiers_.corpus().prefetch_bucket(window.last(kStaticKey));
#pragma GCC unroll 4
    for (int length = kLongestKey; length >= 1; --length) {
        if (window.at(length - 1) == kNoToken || !tiers_.may_be_decisive(window.last(length))) continue;
        const Token token = proposal(tiers_.dynamic(), window.last(length), kDynamic[length - 1], corpus);
        if (token != kNoToken) return token;
    }
    const Record& record = corpus.get();
    return record.size > 0 && kStatic.reached(record[0].count, record.total) ? record[0].token : kNoToken;
}

size_t History::draft(std::span<Token> out) const {
    if (window_.length() < kStaticKey) return 0;
    size_t size = 0;
    for (Key window = window_; size < out.size(); window = window.then(out[size++])) {
        out[size] = predict(window);
        if (out[size] == kNoToken) break;
    }
    return size;
}

Replay History::replay(std::span<const Token> text, std::span<Token> scratch) {
    Replay result;
    const auto start = std::chrono::steady_clock::now();
    while (!text.empty()) {
        const auto guess = scratch.first(draft(scratch));
        const size_t accepted = std::ranges::mismatch(guess, text).in1 - guess.begin();
        result.drafted += guess.size();
        result.accepted += accepted;
        // The step that checks a draft also yields the token after its accepted part.
        const size_t known = std::min(accepted + 1, text.size());
        extend(text.first(known));
        text = text.subspan(known);
    }
    result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return result;
}

void History::finish() {
    tiers_.learn(context_);
    context_.clear();
    window_ = {};
}

void CorpusCounter::extend(std::span<const Token> tokens) {
    for (const Token token : tokens) {
        if (window_.at(kStaticKey - 1) != kNoToken) table_.add(window_.last(kStaticKey), {token, 1});
        table_.trim();
        window_ = window_.then(token);
    }
}

}  // namespace forerun::lookup
