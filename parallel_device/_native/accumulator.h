/* An accumulator machine for arithmetic on floats. The accumulator is eight vector registers, so a whole expression is
   computed on a block of elements before any of them goes back to memory. Each op is IEEE 754's, as in NumPy. */
#include <math.h>
#include <stddef.h>

/* The first eight are in the order of `ROW_LOOPS`. A reversed op has its operand on the left. */
enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, SQUARE, NEGATE, FETCH, SQUARE_ROOT, SUBTRACT_REVERSED, DIVIDE_REVERSED };
enum { BLOCK_BYTES = 256 };

/* A block lies at `data` plus its offset in the row ANDed with `mask`. With 0, all blocks use the same place. */
typedef struct { char *data; ptrdiff_t mask, row_step; } Place;
/* It fills the accumulator from `first`, applies the op with `second`, and stores to `out`. A null place is skipped. */
typedef struct { int opcode, has_scalar; Place first, second, out; } MicroOp;
/* Runs micro-ops on a row of at least one block. The last block overlaps the one before, so no output may be an input. */
typedef void (*Accumulator)(const MicroOp *ops, int count, ptrdiff_t row_bytes);

#ifdef __GNUC__
#define WITH_REGISTER(A, Y, STATEMENT) { Vector x = A, y = Y; (void)y; STATEMENT; A = x; }
#define EACH_REGISTER(Y, STATEMENT) { \
    WITH_REGISTER(a0, Y(0), STATEMENT) WITH_REGISTER(a1, Y(1), STATEMENT) WITH_REGISTER(a2, Y(2), STATEMENT) \
    WITH_REGISTER(a3, Y(3), STATEMENT) WITH_REGISTER(a4, Y(4), STATEMENT) WITH_REGISTER(a5, Y(5), STATEMENT) \
    WITH_REGISTER(a6, Y(6), STATEMENT) WITH_REGISTER(a7, Y(7), STATEMENT) }
#define FROM_BLOCK(I) block[I]
#define FROM_SCALAR(I) scalar
#define BLOCK_AT(PLACE) (Vector *)(PLACE.data + (offset & PLACE.mask))
/* These are tests and not a switch, since an indirect jump can cost more than the op. */
#define UNARY(OPCODE, STATEMENT) if (op->opcode == OPCODE) EACH_REGISTER(FROM_SCALAR, STATEMENT)
#define BINARY(OPCODE, STATEMENT) \
    if (op->opcode == OPCODE) { \
        if (op->has_scalar) { \
            for (int lane = 0; lane < LANES; lane++) scalar[lane] = *(const Scalar *)op->second.data; \
            EACH_REGISTER(FROM_SCALAR, STATEMENT) \
        } else { \
            block = BLOCK_AT(op->second); \
            EACH_REGISTER(FROM_BLOCK, STATEMENT) \
        } \
    }
#define DEFINE_ACCUMULATOR(T, SQRT) \
    LOOP accumulate_##T(const MicroOp *ops, int count, ptrdiff_t row_bytes) { \
        typedef T Scalar; \
        typedef T Vector __attribute__((vector_size(BLOCK_BYTES / 8), aligned(sizeof(T)))); \
        enum { LANES = sizeof(Vector) / sizeof(T) }; \
        Vector a0 = {0}, a1 = a0, a2 = a0, a3 = a0, a4 = a0, a5 = a0, a6 = a0, a7 = a0; \
        for (ptrdiff_t done = 0; done < row_bytes; done += BLOCK_BYTES) { \
            const ptrdiff_t offset = done + BLOCK_BYTES < row_bytes ? done : row_bytes - BLOCK_BYTES; \
            for (const MicroOp *op = ops; op < ops + count; op++) { \
                Vector *block, scalar = {0}; \
                if (op->first.data) { \
                    block = BLOCK_AT(op->first); \
                    EACH_REGISTER(FROM_BLOCK, x = y) \
                } \
                BINARY(MULTIPLY, x *= y) \
                else BINARY(ADD, x += y) \
                else BINARY(SUBTRACT, x -= y) \
                else BINARY(SUBTRACT_REVERSED, x = y - x) \
                else UNARY(SQUARE, x *= x) \
                else BINARY(DIVIDE, x /= y) \
                else BINARY(DIVIDE_REVERSED, x = y / x) \
                else UNARY(NEGATE, x = -x) \
                else UNARY(SQUARE_ROOT, for (int lane = 0; lane < LANES; lane++) x[lane] = SQRT(x[lane])) \
                else if (op->second.data) BINARY(FETCH, x = y) \
                if (op->out.data) { \
                    block = BLOCK_AT(op->out); \
                    EACH_REGISTER(FROM_SCALAR, *block++ = x) \
                } \
            } \
        } \
    }
DEFINE_ACCUMULATOR(float, sqrtf) DEFINE_ACCUMULATOR(double, sqrt)
static const Accumulator ACCUMULATORS[2] = {accumulate_float, accumulate_double};
#else /* It needs vector types. */
static const Accumulator ACCUMULATORS[2] = {NULL, NULL};
#endif
