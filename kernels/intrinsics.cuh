// Macros, and the instructions that CUDA C++ has no built-in function for. This is the only file
// with inline PTX. It precedes every kernel's source, after THREADS and BLOCKS_PER_SM are defined.

using int64 = long long;
using uint64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define KERNEL __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define EACH(i, count) \
    UNROLL             \
    for (int i = 0; i < (count); ++i)

constexpr unsigned ALL_LANES = ~0u;

// The emulator of the tests defines the rest itself.
#ifndef HAS_EMULATED_INTRINSICS

// Tests set this to run the code of older architectures on a newer GPU.
#ifndef TARGET_ARCH
#define TARGET_ARCH __CUDA_ARCH__
#endif

// Return the block's dynamic shared memory, which is aligned to 16 bytes.
template <class T>
INLINE T* get_shared_memory() {
    extern __shared__ __align__(16) char dynamic_shared_memory[];
    return reinterpret_cast<T*>(dynamic_shared_memory);
}

// Convert exactly. CuPy compiles with -ftz, under which a cast flushes subnormal values to zero.
INLINE double widen_float(float value) {
    double result;
    asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(value));
    return result;
}

// Start to load the cache line of a global address into the L2 cache.
INLINE void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Start a copy of 4, 8 or 16 aligned bytes from global to shared memory, bypassing the registers.
template <int BYTES>
INLINE void copy_async(void* target, const void* source) {
#if TARGET_ARCH >= 800
    const unsigned offset = __cvta_generic_to_shared(target);
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(offset), "l"(source));
    } else {
        asm volatile(
            "cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(offset), "l"(source), "n"(BYTES)
        );
    }
#else
    struct alignas(BYTES) Bytes {
        int words[BYTES / 4];
    };
    *static_cast<Bytes*>(target) = *static_cast<const Bytes*>(source);
#endif
}

// Close a group of the calling thread's copies.
INLINE void commit_copies() {
#if TARGET_ARCH >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Wait for all but the thread's last PENDING groups. Other threads see them after a barrier.
template <int PENDING>
INLINE void wait_for_copies() {
#if TARGET_ARCH >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// C += A B for a whole warp, where A is 16 x 8 and B is 8 x 8. With g = lane / 4 and t = lane % 4,
// a lane holds a = A[g][t], A[g + 8][t], A[g][t + 4], A[g + 8][t + 4]; b = B[t][g], B[t + 4][g];
// and c = C[g][2t], C[g][2t + 1], C[g + 8][2t], C[g + 8][2t + 1].
template <class T>
INLINE void multiply_by_shuffles(T (&c)[4], const T (&a)[4], const T (&b)[2]) {
    const int lane = threadIdx.x % 32;
    EACH(k, 8)
        EACH(i, 2)
            EACH(j, 2) {
                const T left = __shfl_sync(ALL_LANES, a[k / 4 * 2 + i], lane / 4 * 4 + k % 4);
                c[2 * i + j] +=
                    left * __shfl_sync(ALL_LANES, b[k / 4], (lane % 4 * 2 + j) * 4 + k % 4);
            }
}

// The product above on the float64 tensor cores.
INLINE void multiply_fragments(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
#if TARGET_ARCH >= 900
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#elif TARGET_ARCH >= 800
    EACH(k, 2)
        EACH(i, 2) {
            asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
                : "+d"(c[2 * i]), "+d"(c[2 * i + 1])
                : "d"(a[2 * k + i]), "d"(b[k]));
        }
#else
    multiply_by_shuffles(c, a, b);
#endif
}

// The product above in TF32: the low 13 bits of each factor may be dropped, which changes it by up
// to 2^-10 of its value, and sums may be truncated instead of rounded.
INLINE void multiply_fragments(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
#if TARGET_ARCH >= 800
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#else
    multiply_by_shuffles(c, a, b);
#endif
}

#endif
