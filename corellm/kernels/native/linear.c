// RMS norms, and matrix products with what comes before and after them.
// Weights are read as the checkpoint lays them out, so nothing is packed or held twice.
#include "vectors.h"

enum { PLAIN, ADDED, GATED, FLOAT32 };  // what becomes of a product
#define BLOCK_BYTES (192 << 10)  // of x, which stay in the L2 cache while the weights pass by
#define MOST_ROWS 192
#define TILE_LINES (TILE_W * LANES / 16)  // the cache lines of weights that a tile's step reads

static void normalize(element *out, const element *x, const element *gain, int64_t n, float eps) {
    float scale = inverse_rms(x, n, eps);
    for (int64_t i = 0; i < n; i += LANES)
        store(out + i, load(x + i, n - i) * scale * load(gain + i, n - i), n - i);
}

void rms_norm(element *out, const element *x, const element *gain, float eps, int64_t rows,
              int64_t n, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * n > 1 << 15)
    for (int64_t row = 0; row < rows; row++) normalize(out + row * n, x + row * n, gain, n, eps);
}

typedef struct {
    void *out;
    const element *x, *weight, *bias;
    int64_t inputs, outputs, ending;
} Product;

INLINE void finish(const Product *p, floats y, int64_t row, int64_t column, int64_t n) {
    int64_t at = row * p->outputs + column;
    element *out = (element *)p->out + at;
    if (p->bias) y += load(p->bias + column, n);
    if (p->ending == FLOAT32) store_floats((float *)p->out + at, y, n);
    else store(out, p->ending == ADDED ? y + load(out, n) : y, n);
}

INLINE void run_tile(const Product *p, floats y[TILE_X], int rows, int64_t row,
                     const element *const w[TILE_W], const char *ahead, int lines) {
    const element *x[TILE_X];
    UNROLLED (int i = 0; i < rows; i++) x[i] = p->x + (row + i) * p->inputs;
    dot_tile(y, rows, x, w, p->inputs, ahead, lines);
}

// The products of `count` rows of x with TILE_W rows of the weight, of which `n` exist. The weights
// that come next are fetched from memory all the while, spread over the tiles.
static void run_column(const Product *p, floats *y, int64_t first, int64_t count, int64_t column,
                       int64_t n) {
    const element *w[TILE_W];
    UNROLLED (int j = 0; j < TILE_W; j++) w[j] = p->weight + (column + MIN(j, n - 1)) * p->inputs;
    const char *ahead = (const char *)(w[0] + TILE_W * p->inputs);
    int64_t row = 0, bytes = TILE_W * p->inputs * sizeof(element);
    int64_t tiles = count / TILE_X >= TILE_LINES ? TILE_LINES : 2;  // that share the fetching
    for (int64_t tile = 0; count > TILE_X && row + TILE_X <= count; row += TILE_X, tile++) {
        const char *part = ahead + MIN(tile, tiles - 1) * (bytes / tiles);
        if (tiles == TILE_LINES) run_tile(p, y + row, TILE_X, first + row, w, part, 1);
        else run_tile(p, y + row, TILE_X, first + row, w, part, (TILE_LINES + 1) / 2);
    }
    if (count - row == 3) run_tile(p, y + row, 3, first + row, w, ahead, TILE_LINES);
    if (count - row == 2) run_tile(p, y + row, 2, first + row, w, ahead, TILE_LINES);
    if (count - row == 1) run_tile(p, y + row, 1, first + row, w, ahead, TILE_LINES);
}

static void run_block(const Product *p, int64_t first, int64_t count, int64_t column) {
    floats y[MOST_ROWS], up[MOST_ROWS];
    int64_t n = MIN(TILE_W, p->outputs - column);
    run_column(p, y, first, count, column, n);
    if (p->ending == GATED) {
        run_column(p, up, first, count, p->outputs + column, n);
        for (int64_t i = 0; i < count; i++) y[i] = y[i] / (1 + exp_of(-y[i])) * up[i];
    }
    for (int64_t i = 0; i < count; i++) finish(p, y[i], first + i, column, n);
}

// out = x @ weight.T + bias, or by `ending`: added to `out`; or SiLU of the weight's first half
// times its second, without a bias; or as float32. A `gain` normalizes x first, into `scratch`.
void linear(void *out, const element *x, const element *weight, const element *bias,
            const element *gain, element *scratch, float eps, int64_t rows, int64_t inputs,
            int64_t outputs, int64_t ending, int64_t threads) {
    if (gain) rms_norm(scratch, x, gain, eps, rows, inputs, threads);
    Product p = {out, gain ? scratch : x, weight, bias, inputs, outputs, ending};
    int64_t most = BLOCK_BYTES / (inputs * sizeof(element)) / TILE_X * TILE_X;
    most = MIN(MOST_ROWS, MAX(12 * TILE_X, most));
#pragma omp parallel num_threads(threads) if (rows * inputs * outputs > 1 << 16)
    for (int64_t first = 0; first < rows; first += most) {
#pragma omp for schedule(guided, 4) nowait
        for (int64_t column = 0; column < outputs; column += TILE_W)
            run_block(&p, first, MIN(most, rows - first), column);
    }
}
