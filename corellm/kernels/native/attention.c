// Causal attention that reads the paged cache in place, and the step that fills the cache.
#include "vectors.h"

#define MOST_DIM 576
#define CHUNK 64  // keys. Chunks start at its multiples, so a row's sums have one order.
#define ROWS (8 * TILE_X)  // queries, of any tokens and heads, that share each read of a chunk
#define COLUMNS (LANES == 16 ? 4 : 2)  // vectors of a value that are summed at once

// The first 2 * `pairs` values of the head turn.
static void rotate(element *out, const element *head, const element *gain, float eps, float offset,
                   const float *angles, int64_t pairs, int64_t dim) {
    float scale = gain ? inverse_rms(head, dim, eps) : 1;
    for (int64_t i = 0; i < pairs; i += LANES) {
        int64_t n = pairs - i;
        floats low = load(head + i, n) * scale, high = load(head + pairs + i, n) * scale;
        if (gain) low *= load(gain + i, n) + offset, high *= load(gain + pairs + i, n) + offset;
        floats cos = load_floats(angles + i, n), sin = load_floats(angles + pairs + i, n);
        store(out + i, low * cos - high * sin, n);
        store(out + pairs + i, high * cos + low * sin, n);
    }
    for (int64_t i = 2 * pairs; i < dim; i += LANES) {
        floats still = load(head + i, dim - i) * scale;
        store(out + i, gain ? still * (load(gain + i, dim - i) + offset) : still, dim - i);
    }
}

// qkv is [tokens, heads + 2 * kv_heads, dim], and the cache [blocks, 2, kv_heads, block_size, dim].
void rotate_and_cache(element *qkv, element *cache, const int64_t *cache_index,
                      const int64_t *positions, const float *rotary, const element *query_gain,
                      const element *key_gain, float eps, float offset, int64_t tokens,
                      int64_t heads, int64_t kv_heads, int64_t block_size, int64_t dim,
                      int64_t pairs, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (tokens > 16)
    for (int64_t token = 0; token < tokens; token++) {
        const float *angles = rotary ? rotary + positions[token] * 2 * pairs : NULL;
        element *head = qkv + token * (heads + 2 * kv_heads) * dim;
        int64_t block = cache_index[token] / block_size, within = cache_index[token] % block_size;
        for (int64_t h = 0; h < heads; h++, head += dim)
            rotate(head, head, query_gain, eps, offset, angles, pairs, dim);
        for (int64_t h = 0; h < 2 * kv_heads; h++, head += dim) {
            element *place = cache + ((block * 2 * kv_heads + h) * block_size + within) * dim;
            if (h < kv_heads) rotate(place, head, key_gain, eps, offset, angles, pairs, dim);
            else memcpy(place, head, dim * sizeof(element));
        }
    }
}

typedef struct {
    const element *query;
    element *out;
    int64_t first, last;  // the keys that it sees
    float top, total;  // of the softmax so far
    float soft_cap;  // 0 is none
    floats sums[MOST_DIM / LANES];
} Row;

// Turn a row's scores into weights, and return how much its earlier sums fade.
INLINE float soften(Row *row, floats scores[CHUNK / LANES], int64_t start, float scale) {
    floats top = splat(row->top), total = {0};
    UNROLLED (int i = 0; i < CHUNK / LANES; i++) {
        ints key = lane_numbers() + (int32_t)(start + i * LANES);
        ints is_seen = (key >= (int32_t)row->first) & (key <= (int32_t)row->last);
        floats score = scores[i] * scale;
        if (row->soft_cap)  // tanh(x) is 1 - 2 / (exp(2 * x) + 1)
            score = row->soft_cap * (1 - 2 / (exp_of(score * (2 / row->soft_cap)) + 1));
        scores[i] = choose(is_seen, score, splat(-INFINITY));
        top = larger(scores[i], top);
    }
    float best = max_of(top), fade = exp_of(splat(row->top - best))[0];
    UNROLLED (int i = 0; i < CHUNK / LANES; i++) total += scores[i] = exp_of(scores[i] - best);
    row->top = best, row->total = row->total * fade + sum_of(total);
    return fade;
}

INLINE void add_values(Row *rows, int count, floats weights[TILE_X][CHUNK / LANES],
                       const float fades[TILE_X], const element *const *keys, int64_t length,
                       int64_t to_values, int64_t column, int columns, int64_t n) {
    floats sums[TILE_X][COLUMNS];
    UNROLLED (int i = 0; i < count; i++) UNROLLED (int c = 0; c < columns; c++)
        sums[i][c] = rows[i].sums[column / LANES + c] * fades[i];
    for (int64_t key = 0; key < length; key++)
        UNROLLED (int c = 0; c < columns; c++) {
            floats value = load(keys[key] + to_values + column + c * LANES, n);
            UNROLLED (int i = 0; i < count; i++)
                sums[i][c] = fused(splat(((float *)weights[i])[key]), value, sums[i][c]);
        }
    UNROLLED (int i = 0; i < count; i++) UNROLLED (int c = 0; c < columns; c++)
        rows[i].sums[column / LANES + c] = sums[i][c];
}

// Take `count` rows through the chunk whose keys are at `keys`.
INLINE void read_chunk(Row *rows, int count, const element *const *keys, int64_t start,
                       int64_t to_values, int64_t dim, float scale) {
    int64_t length = MIN(CHUNK, rows[count - 1].last + 1 - start), column = 0;
    if (length <= 0 || rows[0].first >= start + CHUNK) return;
    floats scores[TILE_X][CHUNK / LANES], tile[TILE_X];
    const element *queries[TILE_X];
    float fades[TILE_X];
    UNROLLED (int i = 0; i < count; i++) queries[i] = rows[i].query;
    for (int64_t key = 0; key < length; key += TILE_W) {
        dot_tile(tile, count, queries, keys + key, dim, NULL, 0);
        UNROLLED (int i = 0; i < count; i++) memcpy((float *)scores[i] + key, tile + i, 4 * TILE_W);
    }
    UNROLLED (int i = 0; i < count; i++) fades[i] = soften(rows + i, scores[i], start, scale);
    for (; column + COLUMNS * LANES <= dim; column += COLUMNS * LANES)
        add_values(rows, count, scores, fades, keys, length, to_values, column, COLUMNS, LANES);
    for (; column < dim; column += LANES)
        add_values(rows, count, scores, fades, keys, length, to_values, column, 1, dim - column);
}

typedef struct {
    const element *keys;  // of one KV head, in block 0
    const int32_t *blocks;  // of one request
    int64_t block_size, block_stride, to_values, dim;  // `to_values` leads from a key to its value
} Pages;

// Find a chunk's keys, and start to fetch them and their values. Those past `last` repeat it.
static void locate(const Pages *pages, const element **keys, int64_t start, int64_t last) {
    int64_t block = start / pages->block_size, within = start % pages->block_size, i = 0;
    for (; i < MIN(CHUNK, last + 1 - start); i++) {
        keys[i] = pages->keys + pages->blocks[block] * pages->block_stride + within * pages->dim;
        if (++within == pages->block_size) within = 0, block++;
        for (int64_t at = 0; at < pages->dim; at += 64 / sizeof(element)) {
            __builtin_prefetch(keys[i] + at, 0, 2);
            __builtin_prefetch(keys[i] + pages->to_values + at, 0, 2);
        }
    }
    for (; i < CHUNK; i++) keys[i] = keys[i - 1];
}

static void attend_rows(Row *rows, int64_t count, const Pages *pages, float scale) {
    const element *keys[2][CHUNK];
    int64_t start = rows[0].first / CHUNK * CHUNK, last = rows[count - 1].last, dim = pages->dim;
    locate(pages, keys[0], start, last);
    for (int now = 0; start <= last; start += CHUNK, now ^= 1) {
        if (start + CHUNK <= last) locate(pages, keys[now ^ 1], start + CHUNK, last);
        for (Row *row = rows; row < rows + count; row += TILE_X) {
            int64_t left = rows + count - row;
            if (left >= 3) read_chunk(row, 3, keys[now], start, pages->to_values, dim, scale);
            else if (left == 2) read_chunk(row, 2, keys[now], start, pages->to_values, dim, scale);
            else read_chunk(row, 1, keys[now], start, pages->to_values, dim, scale);
        }
    }
    for (Row *row = rows; row < rows + count; row++)
        for (int64_t i = 0; i < dim; i += LANES)
            store(row->out + i, row->sums[i / LANES] / row->total, dim - i);
}

// Request r has the tokens from bounds[r] to bounds[r + 1]. A window of 0 is none.
void attend(element *out, const element *query, const element *cache, const int64_t *bounds,
            const int64_t *slots, const int64_t *positions, const int32_t *block_table,
            const float *sinks, float scale, float soft_cap, int64_t window, int64_t requests,
            int64_t query_stride, int64_t heads, int64_t kv_heads, int64_t dim,
            int64_t table_width, int64_t block_size, int64_t block_stride, int64_t to_values,
            int64_t threads) {
    int64_t group = heads / kv_heads;
#pragma omp parallel num_threads(threads)
    for (int64_t request = 0; request < requests; request++) {
        int64_t token = bounds[request], count = (bounds[request + 1] - token) * group;
        int64_t tiles = (count + ROWS - 1) / ROWS;
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < kv_heads * tiles; task++) {
            int64_t kv_head = task / tiles, first = (tiles - 1 - task % tiles) * ROWS;
            Pages pages = {cache + kv_head * block_size * dim,
                           block_table + slots[token] * table_width, block_size,
                           block_stride, to_values, dim};
            Row rows[ROWS];
            for (int64_t i = 0; i < MIN(ROWS, count - first); i++) {
                int64_t own = token + (first + i) / group;
                int64_t head = kv_head * group + (first + i) % group;
                Row *row = rows + i;
                row->query = query + own * query_stride + head * dim;
                row->out = out + (own * heads + head) * dim;
                row->last = positions[own];
                row->first = window ? MAX(0, row->last + 1 - window) : 0;
                row->top = sinks ? MAX(sinks[head], -3e38f) : -3e38f, row->total = sinks ? 1 : 0;
                row->soft_cap = soft_cap;
                memset(row->sums, 0, (dim + LANES - 1) / LANES * sizeof(floats));
            }
            attend_rows(rows, MIN(ROWS, count - first), &pages, scale);
        }
    }
}
