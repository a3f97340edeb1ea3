// Runs a CUDA kernel on the CPU. It precedes the kernel's own source, and EXPORT follows that.
//
// Blocks run one after another. A block's threads are user-level threads, each of which runs until
// it meets the barrier. So a missing barrier gives a wrong result every time, not now and then.
// Launches and blocks alternate the threads' order, which shows a race in either direction.

#include <ucontext.h>

extern "C" void* malloc(unsigned long);
extern "C" void* realloc(void*, unsigned long);
extern "C" void free(void*);

#define __global__ static inline  // So that only the exported kernel is compiled.
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __builtin_assume(condition)

template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;

namespace harness {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 32768;
using Context = void*[5];
static Context scheduler, threads[MOST_THREADS];
alignas(64) static char stacks[MOST_THREADS][STACK_BYTES];
static void (*kernel_call)(void**);
static void** arguments;
static int started, waiting, barrier_line;
static unsigned awaited[MOST_THREADS], arrived[MOST_THREADS / 32];
static void* slots[MOST_THREADS];
static char* shared_memory;
// A thread's asynchronous copies. They complete as late as possible: when it waits for them.
struct Copy { void* target; const void* source; int bytes, group; };
static struct { Copy* copies; int count, capacity, group; } pending[MOST_THREADS];
static bool diverged, backwards, progressed, at_barrier[MOST_THREADS];

// `swapcontext` would make a system call each time, so a `ucontext_t` only starts a thread.
#define SWITCH [[gnu::noinline, gnu::no_sanitize_address]] static void
SWITCH resume(Context to) { __builtin_longjmp(to, 1); }
SWITCH hand_over(Context from, Context to) {
    if (!__builtin_setjmp(from)) resume(to);
}
SWITCH start(const ucontext_t* thread) {
    if (!__builtin_setjmp(scheduler)) setcontext(thread);
}

static void barrier(int line) {
    diverged |= waiting++ && line != barrier_line;
    barrier_line = line;
    progressed = at_barrier[threadIdx.x] = true;
    hand_over(threads[threadIdx.x], scheduler);
}

// Waits for the lanes of `mask`. The last to arrive calls `combine(slots)` on the warp's 32 slots,
// which then hold the results. Each lane's slot is on its own stack.
template <class Slot, class Combine>
void exchange(unsigned mask, Slot& slot, Combine combine) {
    const int t = threadIdx.x, first = t & ~31;
    if (int(blockDim.x) - first < 32) mask &= (1u << (blockDim.x - first)) - 1;
    diverged |= !(mask >> t % 32 & 1);
    awaited[t] = mask, slots[t] = &slot, progressed = true;
    if (((arrived[t / 32] |= 1u << t % 32) & mask) == mask) {
        bool is_complete = true;
        for (int lane = 0; lane < 32; ++lane) is_complete &= !(mask >> lane & 1) || awaited[first + lane] == mask;
        if (is_complete) {
            combine(reinterpret_cast<Slot**>(slots + first), mask);
            for (int lane = 0; lane < 32; ++lane) if (mask >> lane & 1) awaited[first + lane] = 0;
            arrived[t / 32] &= ~mask;
        }
    }
    if (awaited[t]) hand_over(threads[t], scheduler);
}

// Returns `compute(values, lane, mask)`, where `values` holds the value of each lane of `mask`.
template <class Result, class T, class Compute>
Result apply_to_warp(unsigned mask, T value, Compute compute) {
    struct Slot { T value; Result result; Compute* compute; } slot{value, {}, &compute};
    exchange(mask, slot, [](Slot** lanes, unsigned mask) {
        T values[32];
        __builtin_memset(values, 0xff, sizeof values);  // What a shuffle reads outside `mask`.
        for (int i = 0; i < 32; ++i) if (mask >> i & 1) values[i] = lanes[i]->value;
        for (int i = 0; i < 32; ++i) if (mask >> i & 1) lanes[i]->result = (*lanes[i]->compute)(values, i, mask);
    });
    return slot.result;
}

// Threads are kept from launch to launch. The end of the kernel is a barrier at line 0.
static void run_thread() {
    hand_over(threads[started], scheduler);
    for (;; barrier(0)) kernel_call(arguments);
}

// Returns false if the threads of a block did not all meet at the same barriers.
static bool run_grid(int blocks_x, int blocks_y, int count, int shared_bytes) {
    if (diverged) {
        __builtin_memset(awaited, 0, sizeof awaited);
        __builtin_memset(arrived, 0, sizeof arrived);
    }
    free(shared_memory);
    shared_memory = static_cast<char*>(malloc(shared_bytes));  // The sanitizer checks its bounds.
    for (started = diverged ? 0 : started; started < count; ++started) {
        static ucontext_t thread;
        getcontext(&thread);
        thread.uc_stack = {.ss_sp = stacks[started], .ss_flags = 0, .ss_size = STACK_BYTES};
        makecontext(&thread, run_thread, 0);
        start(&thread);
    }
    gridDim = {unsigned(blocks_x), unsigned(blocks_y)};
    blockDim = {unsigned(count), 1};
    diverged = false;
    for (int block = 0; block < blocks_x * blocks_y && !diverged; ++block) {
        blockIdx = {unsigned(block % blocks_x), unsigned(block / blocks_x)};
        backwards = !backwards;
        __builtin_memset(shared_memory, 0xff, shared_bytes);
        for (int t = 0; t < count; ++t) pending[t].count = 0;
        do {
            waiting = 0;
            __builtin_memset(at_barrier, 0, sizeof at_barrier);
            while (waiting < count && !diverged) {  // Lanes that wait for their warp need more turns.
                progressed = false;
                for (int t = 0; t < count; ++t) {
                    threadIdx.x = backwards ? count - 1 - t : t;
                    if (!at_barrier[threadIdx.x] && !awaited[threadIdx.x]) hand_over(scheduler, threads[threadIdx.x]);
                }
                diverged |= !progressed;
            }
        } while (barrier_line != 0 && !diverged);
    }
    return !diverged;
}

template <class... Parameters>
const char* signature(void (*)(Parameters...)) {
    return __PRETTY_FUNCTION__;
}

template <class... Parameters>
int get_parameter_size(void (*)(Parameters...), int index) {
    const int sizes[] = {int(sizeof(Parameters))...};
    return sizes[index];
}

// As with cuLaunchKernel, each entry of `values` points to one argument.
template <class... Parameters>
void call(void (*kernel)(Parameters...), void** values) {
    struct Call {
        Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
    };
    Call{kernel, *static_cast<Parameters*>(*values++)...};  // Braces evaluate from left to right.
}

}  // namespace harness

#define __syncthreads() harness::barrier(__LINE__)

#define EXPORT(...)                                                                         \
    extern "C" const char* signature() { return harness::signature(&__VA_ARGS__); }         \
    extern "C" int get_parameter_size(int i) { return harness::get_parameter_size(&__VA_ARGS__, i); } \
    extern "C" int launch(int blocks_x, int blocks_y, int threads, int shared_bytes, void** values) { \
        harness::kernel_call = [](void** values) { harness::call(&__VA_ARGS__, values); };  \
        harness::arguments = values;                                                        \
        return harness::run_grid(blocks_x, blocks_y, threads, shared_bytes);                \
    }
