/* Loops on floats that take several rows at a call, where NumPy's take one. Each makes the same IEEE 754 operations in
   the same order as NumPy does, so the bits are the same. */
#include <math.h>
#include <stddef.h>

/* Where the values of an operand are. `step` is in bytes, and 0 for one value in each row. */
typedef struct { char *data; ptrdiff_t step, row_step; } Values;
typedef void (*RowLoop)(const Values *first, const Values *second, const Values *out, ptrdiff_t rows, ptrdiff_t length);
/* Reduces the middle axis of a dense array of shape (outer, length, width), for the first `columns` of the last. */
typedef void (*ReduceLoop)(const void *in, void *out, ptrdiff_t outer, ptrdiff_t length, ptrdiff_t width, ptrdiff_t columns);

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#define LOOP __attribute__((target_clones("avx2", "default"))) static void
#define HAS_WIDE_LOOPS 1
#else
#define LOOP static void
#define HAS_WIDE_LOOPS 0 /* NumPy's own loops may then use wider vectors than these. */
#endif
/* An output is either apart from an input, or is the very same elements. */
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#elif defined(__GNUC__)
#define INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 2")
#else
#define INDEPENDENT __pragma(loop(ivdep))
#endif

#define EACH_ROW(T, X, Y, FORMULA) \
    for (ptrdiff_t row = 0; row < rows; row++) { \
        const T *xs = (const T *)(a.data + row * a.row_step), *ys = (const T *)(b.data + row * b.row_step); \
        const T x0 = xs[0], y0 = ys[0]; \
        T *results = (T *)(c.data + row * c.row_step); \
        INDEPENDENT for (ptrdiff_t i = 0; i < length; i++) { const T x = X, y = Y; (void)y; results[i] = FORMULA; } \
        (void)x0, (void)y0; \
    }
#define EACH_STRIDED_ROW(T, FORMULA) \
    for (ptrdiff_t row = 0; row < rows; row++) { \
        const char *xs = a.data + row * a.row_step, *ys = b.data + row * b.row_step; \
        char *results = c.data + row * c.row_step; \
        for (ptrdiff_t i = 0; i < length; i++, xs += a.step, ys += b.step, results += c.step) { \
            const T x = *(const T *)xs, y = *(const T *)ys; \
            (void)y; \
            *(T *)results = FORMULA; \
        } \
    }
#define IS_STRIDED(T, VALUES) (VALUES.step && VALUES.step != (ptrdiff_t)sizeof(T))
#define DEFINE_ROWS(NAME, T, FORMULA) \
    LOOP NAME##_##T(const Values *first, const Values *second, const Values *out, ptrdiff_t rows, ptrdiff_t length) { \
        const Values a = *first, b = *second, c = *out; \
        if (IS_STRIDED(T, a) || IS_STRIDED(T, b) || IS_STRIDED(T, c)) EACH_STRIDED_ROW(T, FORMULA) \
        else if (a.step && b.step) EACH_ROW(T, xs[i], ys[i], FORMULA) \
        else if (a.step) EACH_ROW(T, xs[i], y0, FORMULA) \
        else if (b.step) EACH_ROW(T, x0, ys[i], FORMULA) \
        else EACH_ROW(T, x0, y0, FORMULA) \
    }
#define DEFINE_BOTH(NAME, FORMULA) DEFINE_ROWS(NAME, float, FORMULA) DEFINE_ROWS(NAME, double, FORMULA)
DEFINE_BOTH(add, x + y) DEFINE_BOTH(subtract, x - y) DEFINE_BOTH(multiply, x * y) DEFINE_BOTH(divide, x / y)
DEFINE_BOTH(square, x * x) DEFINE_BOTH(negative, -x) DEFINE_BOTH(positive, x)
DEFINE_ROWS(sqrt, float, sqrtf(x)) DEFINE_ROWS(sqrt, double, sqrt(x))

/* Reduces along a leading axis, one row after another. */
#define BY_ROWS(T, START, FORMULA) \
    for (ptrdiff_t block = 0; block < outer; block++, in += length * width, out += width) { \
        for (ptrdiff_t i = 0; i < columns; i++) out[i] = START; \
        for (ptrdiff_t row = 0; row < length; row++) { \
            const T *values = in + row * width; \
            INDEPENDENT for (ptrdiff_t i = 0; i < columns; i++) { const T x = out[i], y = values[i]; out[i] = FORMULA; } \
        } \
    }
#define REDUCE_LOOP(NAME, T) \
    LOOP NAME##_##T(const void *source, void *target, ptrdiff_t outer, ptrdiff_t length, ptrdiff_t width, ptrdiff_t columns)

/* NumPy adds up to 128 values in eight lanes, and halves a longer run at a multiple of eight. */
#define DEFINE_SUM(T) \
    static inline T short_sum_##T(const T *in, ptrdiff_t length) { \
        T total = 0; \
        ptrdiff_t done = 0; \
        if (length >= 8) { \
            T lanes[8]; \
            for (int lane = 0; lane < 8; lane++) lanes[lane] = in[lane]; \
            for (done = 8; done + 8 <= length; done += 8) \
                for (int lane = 0; lane < 8; lane++) lanes[lane] += in[done + lane]; \
            total += ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) + ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7])); \
        } \
        for (; done < length; done++) total += in[done]; \
        return total; \
    } \
    static T long_sum_##T(const T *in, ptrdiff_t length) { \
        ptrdiff_t half = length / 16 * 8; \
        return length <= 128 ? short_sum_##T(in, length) : long_sum_##T(in, half) + long_sum_##T(in + half, length - half); \
    } \
    REDUCE_LOOP(sum, T) { \
        const T *in = (const T *)source; \
        T *out = (T *)target; \
        if (width > 1) BY_ROWS(T, 0, x + y) \
        else if (length <= 128) for (ptrdiff_t row = 0; row < outer; row++) out[row] = short_sum_##T(in + row * length, length); \
        else for (ptrdiff_t row = 0; row < outer; row++) out[row] = long_sum_##T(in + row * length, length); \
    }
#define DEFINE_EXTREME(NAME, T, BEATS) \
    REDUCE_LOOP(NAME, T) { \
        const T *in = (const T *)source; \
        T *out = (T *)target; \
        if (width > 1) BY_ROWS(T, in[i], (y BEATS x) | (y != y) ? y : x) \
        else for (ptrdiff_t row = 0; row < outer; row++, in += length) { \
            T best = in[0]; \
            int has_nan = 0; \
            for (ptrdiff_t i = 0; i < length; i++) { best = in[i] BEATS best ? in[i] : best; has_nan |= in[i] != in[i]; } \
            out[row] = has_nan ? (T)NAN : best; \
        } \
    }
DEFINE_SUM(float) DEFINE_SUM(double)
DEFINE_EXTREME(max, float, >) DEFINE_EXTREME(max, double, >) DEFINE_EXTREME(min, float, <) DEFINE_EXTREME(min, double, <)

/* How many bytes are not zero. */
LOOP count_true(const unsigned char *mask, ptrdiff_t length, ptrdiff_t *total) {
    ptrdiff_t done = 0, found = 0;
    for (; done + 224 <= length; done += 224) {
        unsigned char few = 0;
        for (int i = 0; i < 224; i++) few += mask[done + i] != 0;
        found += few;
    }
    for (; done < length; done++) found += mask[done] != 0;
    *total = found;
}

#define PAIR(NAME) {NAME##_float, NAME##_double}
/* In the order of `ROW_LOOP_NAMES` in loops.pxi, and of `Reduction` in reductions.pxi. Each is for floats, then doubles. */
static const RowLoop ROW_LOOPS[8][2] = {
    PAIR(add), PAIR(subtract), PAIR(multiply), PAIR(divide), PAIR(square), PAIR(negative), PAIR(positive), PAIR(sqrt)
};
static const ReduceLoop REDUCE_LOOPS[4][2] = {PAIR(sum), PAIR(sum), PAIR(max), PAIR(min)};
#undef PAIR
