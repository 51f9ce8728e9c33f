// The three tiers and the rule that drafts from them. docs/lookup.md states the rule.
#pragma once

#include <bitset>
#include <optional>
#include <span>

#include "index.h"
#include "table.h"

namespace forerun::lookup {

inline constexpr size_t kLongestDraft = 1024;

// The dynamic and static tiers, which all requests share. Every token given to this file's classes must be checked
// to lie in the vocabulary.
class Tiers {
  public:
    Tiers(uint32_t vocab_size, Index corpus, Table dynamic, bool keep_unsaved);

    uint32_t vocab_size() const { return vocab_size_; }
    const Table& dynamic() const { return dynamic_; }
    const Index& corpus() const { return corpus_; }

    // The static followers of the last two tokens. The leader of a record that is not empty lies in the vocabulary.
    Record static_followers(Key window) const;

    // False for nearly all keys that miss the dynamic tier's thresholds, and for none that reaches them.
    bool may_be_decisive(Key key) const { return decisive_[key.hash() >> (64 - kFilterBits)]; }

    void learn(const Table& context);
    // What has been learned since the last call. Empty without `keep_unsaved`.
    Table take_unsaved();

  private:
    // Few keys of the dynamic tier can ever draft. This filter stays in the CPU's cache, which the tier outgrows.
    static constexpr int kFilterBits = 20;

    void mark_if_decisive(const Table::Entry& entry);
    void rebuild_filter();

    uint32_t vocab_size_;
    Index corpus_;
    Table dynamic_;
    std::optional<Table> unsaved_;
    std::bitset<size_t{1} << kFilterBits> decisive_;
};

struct Replay {
    uint64_t drafted = 0, accepted = 0;
    double seconds = 0;
};

// One request's context tier, and the last four tokens, which are all that drafting needs of the history itself.
class History {
  public:
    History(Tiers& tiers, size_t max_bytes) : tiers_(tiers), context_(max_bytes) {}

    const Tiers& tiers() const { return tiers_; }
    Key window() const { return window_; }

    void extend(std::span<const Token> tokens);
    // Fills the start of `out`, and returns how many tokens that took.
    size_t draft(std::span<Token> out) const;
    // Drafts along `text` as if a model were generating it, with `scratch.size()` as the limit.
    Replay replay(std::span<const Token> text, std::span<Token> scratch);
    // Folds the context tier into the dynamic tier, and leaves the history empty.
    void finish();

  private:
    Token predict(Key window) const;

    Tiers& tiers_;
    Table context_;
    Key window_;
};

// Counts the followers of every two tokens of a text that arrives in pieces.
class CorpusCounter {
  public:
    explicit CorpusCounter(size_t max_bytes) : table_(max_bytes) {}

    void extend(std::span<const Token> tokens);
    Table& table() { return table_; }

  private:
    Table table_;
    Key window_;
};

}  // namespace forerun::lookup
