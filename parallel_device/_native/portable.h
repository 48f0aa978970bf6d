/* What C11 leaves to each compiler and system: atomic words, spinning, a clock, and floating-point flags. */
#include <fenv.h>
#include <stdint.h>

#ifdef _MSC_VER
#include <intrin.h>
static inline int64_t atomic_read(int64_t *word) { return _InterlockedOr64(word, 0); }
static inline int64_t atomic_swap(int64_t *word, int64_t value) { return _InterlockedExchange64(word, value); }
static inline int64_t atomic_add(int64_t *word, int64_t value) { return _InterlockedExchangeAdd64(word, value); }
static inline int64_t atomic_or(int64_t *word, int64_t value) { return _InterlockedOr64(word, value); }
static inline int atomic_replace(int64_t *word, int64_t old, int64_t value) {
    return _InterlockedCompareExchange64(word, value, old) == old;
}
#else
#define ORDER __ATOMIC_SEQ_CST
static inline int64_t atomic_read(int64_t *word) { return __atomic_load_n(word, ORDER); }
static inline int64_t atomic_swap(int64_t *word, int64_t value) { return __atomic_exchange_n(word, value, ORDER); }
static inline int64_t atomic_add(int64_t *word, int64_t value) { return __atomic_fetch_add(word, value, ORDER); }
static inline int64_t atomic_or(int64_t *word, int64_t value) { return __atomic_fetch_or(word, value, ORDER); }
static inline int atomic_replace(int64_t *word, int64_t old, int64_t value) {
    return __atomic_compare_exchange_n(word, &old, value, 0, ORDER, ORDER);
}
#undef ORDER
#endif

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
static inline void relax_core(void) { YieldProcessor(); }
static inline void yield_core(void) { SwitchToThread(); }
static inline double seconds_now(void) {
    LARGE_INTEGER count, frequency;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&frequency);
    return (double)count.QuadPart / (double)frequency.QuadPart;
}
#else
#include <sched.h>
#include <time.h>
static inline void relax_core(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
static inline void yield_core(void) { sched_yield(); }
static inline double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
#endif

/* Clears this thread's floating-point flags. Returns those that were set, as NumPy's NPY_FPE_ bits. */
static inline int take_flags(void) {
    int raised = fetestexcept(FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID);
    if (!raised) return 0;
    feclearexcept(raised);
    return (raised & FE_DIVBYZERO ? 1 : 0) | (raised & FE_OVERFLOW ? 2 : 0) | (raised & FE_UNDERFLOW ? 4 : 0) |
           (raised & FE_INVALID ? 8 : 0);
}

/* How many eager ops, and how many draws, this thread is inside. */
#ifdef _MSC_VER
static __declspec(thread) int eager_depth, draw_depth;
#else
static _Thread_local int eager_depth, draw_depth;
#endif
