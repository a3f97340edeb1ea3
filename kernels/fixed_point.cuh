// Exact sums of weights with integer atomics, so that the order of the threads does not matter.
//
// A sum is an unsigned integer of `limb_count` 32-bit limbs, least significant first, times
// 2^exponent. Limbs have 32 bits because shared memory has no native 64-bit atomic addition.

struct FixedPointFormat {
    int exponent, limb_count;
};

// A finite, non-negative double as mantissa * 2^exponent.
struct DoubleParts {
    uint64 mantissa;
    int exponent;

    INLINE DoubleParts(double value) {
        const uint64 bits = __double_as_longlong(value), implicit_bit = 1ull << 52;
        const int biased_exponent = bits >> 52 & 0x7ff;
        mantissa = bits % implicit_bit + (biased_exponent ? implicit_bit : 0);
        exponent = max(biased_exponent, 1) - 1075;
    }
};

// Add `high * 2^64 + low` to the sum whose limbs are `stride` apart. `high` is below 2^31.
template <class Index>
INLINE void add_to_limbs(unsigned* limbs, Index stride, uint64 low, unsigned high = 0) {
    NO_UNROLL
    for (; low | high; limbs += stride) {
        const unsigned digit = low;
        const bool carries = digit && atomicAdd(limbs, digit) + digit < digit;
        low = (low >> 32 | uint64(high) << 32) + carries;
        high = 0;
    }
}

// A weight that is a multiple of 2^format.exponent, aligned to the limbs.
struct FixedPointWeight {
    uint64 low;
    unsigned high;
    int first_limb;

    INLINE FixedPointWeight(double weight, FixedPointFormat format) {
        const DoubleParts parts(weight);
        const int shift = max(parts.exponent - format.exponent, 0);
        const uint64 mantissa = parts.mantissa >> min(max(format.exponent - parts.exponent, 0), 63);
        low = mantissa << shift % 32;
        high = mantissa >> 32 >> (32 - shift % 32);
        first_limb = shift / 32;
    }

    template <class Index>
    INLINE void add_to(unsigned* limbs, Index stride) const {
        add_to_limbs(limbs + first_limb * stride, stride, low, high);
    }
};
