// The values that every n-gram table and file is made of.
#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace forerun::lookup {

static_assert(std::endian::native == std::endian::little, "cache files are read and written with plain loads");

using Token = uint32_t;

inline constexpr Token kNoToken = 0xFFFFFFFF;
inline constexpr int kLongestKey = 4;
inline constexpr int kStaticKey = 2;

// llama.cpp's files hold ids and counts as int32.
inline constexpr uint32_t kMaxVocabulary = 0x7FFFFFFF;
inline constexpr uint32_t kMaxCount = 0x7FFFFFFF;

// A cache file's content cannot be used. The message continues a sentence that starts with the file's name.
struct FileError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

inline void check_stored_id(Token token, uint32_t vocab_size) {
    if (token >= vocab_size) {
        throw FileError("holds token id " + std::to_string(token) + ", which is outside the vocabulary of " +
                        std::to_string(vocab_size) + " tokens");
    }
}

// Up to four tokens, newest in the lowest bits, with kNoToken in the unused places. The end of a history is a key
// too, so sliding over text and taking a suffix are a few register operations.
struct Key {
    uint64_t recent = ~uint64_t{0};
    uint64_t earlier = ~uint64_t{0};

    bool operator==(const Key&) const = default;

    // Age 0 is the newest token.
    Token at(int age) const { return static_cast<Token>((age < 2 ? recent : earlier) >> (age % 2 * 32)); }

    int length() const { return (at(0) != kNoToken) + (at(1) != kNoToken) + (at(2) != kNoToken) + (at(3) != kNoToken); }

    Key then(Token token) const { return {recent << 32 | token, earlier << 32 | recent >> 32}; }

    Key last(int tokens) const {
        constexpr uint64_t kBoth = ~uint64_t{0}, kOlder = kBoth << 32;
        return {tokens == 1 ? recent | kOlder : recent, tokens <= 2 ? kBoth : tokens == 3 ? earlier | kOlder : earlier};
    }

    // Part of the index format: it must never change. The high bits are the well mixed ones.
    uint64_t hash() const {
        const uint64_t sum = recent * 0x9E3779B97F4A7C15 + earlier * 0xC2B2AE3D27D4EB4F;
        return (sum ^ sum >> 32) * 0xD6E8FEB86659FD93;
    }
};

struct Follower {
    Token token = kNoToken;
    uint32_t count = 0;
};

}  // namespace forerun::lookup
