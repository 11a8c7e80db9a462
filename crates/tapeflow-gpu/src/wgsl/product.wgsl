// A batch of matrix products, whose operands need not lie in memory as matrices.
//
// A workgroup is 16 × 16 threads, and each keeps a tile of 4 or 8 rows by 4 or 8 columns in its
// registers. Its rows and its columns are 16 apart, so that neighbours write neighbours. The group
// stages 16 terms at a time in shared memory, and loads the next while it multiplies those.
//
// An operand gives four of its *lines* at once, which are rows of the left one and columns of the
// right: `left_lines(batch, numbers)` works out where they are, once, and `left(lines, term)` reads
// one term of each.

// A position in an array, and for a window's taps and stops one in the image too.
struct Places { at: vec4u, y: vec4u, x: vec4u }

const SIDE = 16u;
const SPREAD = SIDE * vec4u(0u, 1u, 2u, 3u);
// The lines that a workgroup covers when each of its threads takes four.
const HALF = 4u * SIDE;

var<workgroup> left_low: array<vec4f, THREADS>;
var<workgroup> left_high: array<vec4f, THREADS>;
var<workgroup> right_low: array<vec4f, THREADS>;
var<workgroup> right_high: array<vec4f, THREADS>;

// The layout is skewed to avoid bank conflicts, whether threads run along the terms or the lanes.
fn staged(term: u32, lane: u32) -> u32 { return (term * SIDE + (lane ^ term)) % THREADS; }

// The term and the lane that a thread loads. Neighbours take what is side by side in memory.
fn duty(thread: u32, has_adjacent_terms: u32) -> vec2u {
    let place = vec2u(thread / SIDE, thread % SIDE);
    return select(place, place.yx, has_adjacent_terms == 1u);
}

fn add_outer(sums: mat4x4f, a: vec4f, b: vec4f) -> mat4x4f {
    return mat4x4f(
        fma(a.xxxx, b, sums[0]),
        fma(a.yyyy, b, sums[1]),
        fma(a.zzzz, b, sums[2]),
        fma(a.wwww, b, sums[3]),
    );
}

fn store_row(start: u32, row: u32, col: u32, sums: vec4f) {
    let at = start + row * p.cols + col;
    if row >= p.rows { return; }
    if col < p.cols { set_out(at, sums.x); }
    if col + SPREAD.y < p.cols { set_out(at + SPREAD.y, sums.y); }
    if col + SPREAD.z < p.cols { set_out(at + SPREAD.z, sums.z); }
    if col + SPREAD.w < p.cols { set_out(at + SPREAD.w, sums.w); }
}

fn store(start: u32, row: u32, col: u32, sums: mat4x4f) {
    store_row(start, row, col, sums[0]);
    store_row(start, row + SPREAD.y, col, sums[1]);
    store_row(start, row + SPREAD.z, col, sums[2]);
    store_row(start, row + SPREAD.w, col, sums[3]);
}

// `out` is `[slices, batch, rows, cols]`, where each slice has `p.slice` of the terms.
fn run(group: u32, thread: u32) {
    let first_col = group % p.tiles_across * select(HALF, 2u * HALF, IS_WIDE);
    let first_row = group / p.tiles_across % p.tiles_down * select(HALF, 2u * HALF, IS_TALL);
    let matrix = group / p.tiles_across / p.tiles_down;
    let batch = matrix % p.batch;
    let first = matrix / p.batch * p.slice;
    let end = min(first + p.slice, p.terms);

    // A line past the last reads the last again, and is not stored.
    let a = duty(thread, p.left_has_adjacent_terms);
    let b = duty(thread, p.right_has_adjacent_terms);
    let rows = first_row + a.y + SPREAD;
    let cols = first_col + b.y + SPREAD;
    let low_rows = left_lines(batch, min(rows, vec4u(p.rows - 1u)));
    let high_rows = left_lines(batch, min(rows + HALF, vec4u(p.rows - 1u)));
    let low_cols = right_lines(batch, min(cols, vec4u(p.cols - 1u)));
    let high_cols = right_lines(batch, min(cols + HALF, vec4u(p.cols - 1u)));

    var top_left = mat4x4f();
    var top_right = mat4x4f();
    var bottom_left = mat4x4f();
    var bottom_right = mat4x4f();
    var count = 0u;
    for (var next = first; next < end + SIDE; next += SIDE) {
        var loaded = mat4x4f();
        if next + a.x < end {
            loaded[0] = left(low_rows, next + a.x);
            if IS_TALL { loaded[1] = left(high_rows, next + a.x); }
        }
        if next + b.x < end {
            loaded[2] = right(low_cols, next + b.x);
            if IS_WIDE { loaded[3] = right(high_cols, next + b.x); }
        }

        for (var term = 0u; term < count; term++) {
            let down = staged(term, thread / SIDE);
            let across = staged(term, thread % SIDE);
            let top = left_low[down];
            let near = right_low[across];
            var far = vec4f();
            top_left = add_outer(top_left, top, near);
            if IS_WIDE {
                far = right_high[across];
                top_right = add_outer(top_right, top, far);
            }
            if IS_TALL {
                let bottom = left_high[down];
                bottom_left = add_outer(bottom_left, bottom, near);
                if IS_WIDE { bottom_right = add_outer(bottom_right, bottom, far); }
            }
        }

        workgroupBarrier();
        left_low[staged(a.x, a.y)] = loaded[0];
        right_low[staged(b.x, b.y)] = loaded[2];
        if IS_TALL { left_high[staged(a.x, a.y)] = loaded[1]; }
        if IS_WIDE { right_high[staged(b.x, b.y)] = loaded[3]; }
        count = min(SIDE, end - next);
        workgroupBarrier();
    }

    let start = matrix * p.rows * p.cols;
    let row = first_row + thread / SIDE;
    let col = first_col + thread % SIDE;
    store(start, row, col, top_left);
    if IS_WIDE { store(start, row, col + HALF, top_right); }
    if IS_TALL { store(start, row + HALF, col, bottom_left); }
    if IS_TALL && IS_WIDE { store(start, row + HALF, col + HALF, bottom_right); }
}

fn plain(at: vec4u) -> Places { return Places(at, vec4u(), vec4u()); }
fn four_on_left(at: vec4u) -> vec4f { return vec4f(lhs(at.x), lhs(at.y), lhs(at.z), lhs(at.w)); }
fn four_on_right(at: vec4u) -> vec4f { return vec4f(rhs(at.x), rhs(at.y), rhs(at.z), rhs(at.w)); }
