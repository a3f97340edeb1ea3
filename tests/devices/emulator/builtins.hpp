// CUDA's built-in functions, and those of kernels/intrinsics.cuh, on top of harness.hpp.

#define HAS_EMULATED_INTRINSICS

#define DEFINE_BIT_CAST(name, From, To) \
    inline To name(From value) { return __builtin_bit_cast(To, value); }
DEFINE_BIT_CAST(__longlong_as_double, long long, double)
DEFINE_BIT_CAST(__double_as_longlong, double, long long)
DEFINE_BIT_CAST(__uint_as_float, unsigned, float)
DEFINE_BIT_CAST(__float_as_uint, float, unsigned)

#define DEFINE_MATH(name)                                         \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
DEFINE_MATH(exp) DEFINE_MATH(log) DEFINE_MATH(log1p) DEFINE_MATH(fabs) DEFINE_MATH(sqrt)
DEFINE_MATH(rint) DEFINE_MATH(ceil)
inline double __dmul_rn(double a, double b) { volatile double product = a * b; return product; }
template <class T> T fmax(T a, T b) { return __builtin_fmax(a, b); }
template <class T> T fmin(T a, T b) { return __builtin_fmin(a, b); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

inline float __saturatef(float x) { return fmin(fmax(x, 0.f), 1.f); }

#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __popc __builtin_popcount
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }

// Atomics exist for integers only: floating-point sums would depend on the order of the threads.
#define DEFINE_ATOMIC(name, Type, update) \
    inline Type name(Type* address, Type value) { const Type old = *address; *address = update; return old; }
#define DEFINE_ATOMICS(Type)                                               \
    DEFINE_ATOMIC(atomicMin, Type, min(old, value))                        \
    DEFINE_ATOMIC(atomicMax, Type, max(old, value))
#define DEFINE_ALL_ATOMICS(Type)                                           \
    DEFINE_ATOMICS(Type)                                                   \
    DEFINE_ATOMIC(atomicAdd, Type, (Type)((unsigned long long)old + value))\
    DEFINE_ATOMIC(atomicOr, Type, old | value)
DEFINE_ALL_ATOMICS(int)
DEFINE_ALL_ATOMICS(unsigned)
DEFINE_ALL_ATOMICS(unsigned long long)
DEFINE_ATOMICS(long long)
inline int atomicCAS(int* address, int expected, int value) {
    const int old = *address;
    if (old == expected) *address = value;
    return old;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return harness::apply_to_warp<T>(mask, value, [=](const T* values, int lane, unsigned) {
        return values[(lane & -width) + (source & (width - 1))];
    });
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
    const unsigned lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}
template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
    return harness::apply_to_warp<unsigned>(mask, value, [](const T* values, int lane, unsigned mask) {
        unsigned equal = 0;
        for (int i = 0; i < 32; ++i) equal |= unsigned(values[i] == values[lane]) << i;
        return equal & mask;
    });
}
inline unsigned __ballot_sync(unsigned mask, bool vote) {
    unsigned slot = vote;
    harness::exchange(mask, slot, [](unsigned** lanes, unsigned mask) {
        unsigned votes = 0;
        for (int i = 0; i < 32; ++i) if (mask >> i & 1) votes |= *lanes[i] << i;
        for (int i = 0; i < 32; ++i) if (mask >> i & 1) *lanes[i] = votes;
    });
    return slot;
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, false); }

template <class T>
T* get_shared_memory() { return reinterpret_cast<T*>(harness::shared_memory); }

inline void prefetch(const void*) {}
inline double widen_float(float value) { return value; }

// The target holds NaN until the copy is waited for, so that an early read or reuse shows.
template <int BYTES>
void copy_async(void* target, const void* source) {
    if (((unsigned long)target | (unsigned long)source) % BYTES) __builtin_trap();
    auto& queue = harness::pending[threadIdx.x];
    if (queue.count == queue.capacity) {
        queue.capacity = 2 * queue.capacity + 16;
        queue.copies = (harness::Copy*)realloc(queue.copies, queue.capacity * sizeof(harness::Copy));
    }
    queue.copies[queue.count++] = {target, source, BYTES, queue.group};
    __builtin_memset(target, 0xff, BYTES);
}

inline void commit_copies() { ++harness::pending[threadIdx.x].group; }

template <int PENDING>
void wait_for_copies() {
    auto& queue = harness::pending[threadIdx.x];
    int remaining = 0;
    for (int i = 0; i < queue.count; ++i) {
        const harness::Copy copy = queue.copies[i];
        if (copy.group < queue.group - PENDING) __builtin_memcpy(copy.target, copy.source, copy.bytes);
        else queue.copies[remaining++] = copy;
    }
    queue.count = remaining;
}

// Float32 factors are truncated to TF32.
template <class T>
void multiply_fragments(T (&c)[4], const T (&a)[4], const T (&b)[2]) {
    struct Fragments { T* c; const T *a, *b; } slot{c, a, b};
    harness::exchange(~0u, slot, [](Fragments** lanes, unsigned) {
        const auto truncate = [](T x) { return sizeof(T) == 4 ? __uint_as_float(__float_as_uint(x) & ~0x1fffu) : x; };
        T left[16][8], right[8][8];
        for (int lane = 0; lane < 32; ++lane) {
            for (int i = 0; i < 4; ++i) left[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = truncate(lanes[lane]->a[i]);
            for (int i = 0; i < 2; ++i) right[lane / 4][lane % 4 + i * 4] = truncate(lanes[lane]->b[i]);
        }
        for (int lane = 0; lane < 32; ++lane) for (int i = 0; i < 4; ++i) {
            const T *row = left[lane / 4 + i / 2 * 8], *column = right[lane % 4 * 2 + i % 2];
            T sum = lanes[lane]->c[i];
            for (int k = 0; k < 8; ++k) sum += row[k] * column[k];
            lanes[lane]->c[i] = sum;
        }
    });
}
